//! From a profile to a conclusion: the losses in `report` and `replay`, and the page around them.

mod accounts;
mod doubts;
mod made_up;
mod page;
mod replayed;
mod scopes;
