//! Compressed PTX that is part of the program, with one build per target.

use std::io::Read;

use flate2::read::GzDecoder;

use crate::{Error, Result};

/// A [`Module`](crate::cuda::Module) of the PTX that `cargo xtask ptx` wrote into this crate.
///
/// The line `// module: scale sm_80 sm_90` in a `.cu` file yields `ptx/scale.sm_80.ptx.gz` and
/// `ptx/scale.sm_90.ptx.gz` beside `Cargo.toml`. On first use, the module decompresses and loads the
/// newest listed target that the card can run. A target that ends in `a`, such as `sm_90a`, runs only
/// on that very architecture.
///
/// ```
/// use tokenspeed_kernel::cuda::{Module, embed_ptx};
///
/// static RMSNORM: Module = embed_ptx!("rmsnorm", sm_80, sm_90);
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! __embed_ptx {
    ($name:literal, $($target:ident),+ $(,)?) => {
        $crate::cuda::Module::from_builds(
            $name,
            &[$($crate::cuda::PtxBuild {
                target: ::core::stringify!($target),
                gzip: ::core::include_bytes!(::core::concat!(
                    ::core::env!("CARGO_MANIFEST_DIR"),
                    "/ptx/",
                    $name,
                    ".",
                    ::core::stringify!($target),
                    ".ptx.gz"
                )),
            }),+],
        )
    };
}

/// One target's PTX, as `embed_ptx!` lists it.
#[doc(hidden)]
pub struct PtxBuild {
    pub target: &'static str,
    pub gzip: &'static [u8],
}

/// The text of the build that suits a card of compute capability `card_arch` best.
pub(super) fn best_ptx(name: &str, builds: &[PtxBuild], card_arch: u32) -> Result<String> {
    let build = best_build(name, builds, card_arch)?;
    let mut ptx = String::new();
    match GzDecoder::new(build.gzip).read_to_string(&mut ptx) {
        Ok(_) => Ok(ptx),
        Err(error) => Err(Error::invalid(format!(
            "ptx/{name}.{}.ptx.gz is damaged ({error}): run `cargo xtask ptx`",
            build.target
        ))),
    }
}

fn best_build<'a>(name: &str, builds: &'a [PtxBuild], card_arch: u32) -> Result<&'a PtxBuild> {
    let best = builds
        .iter()
        .filter_map(|build| Some((Target::parse(build.target)?, build)))
        .filter(|(target, _)| target.runs_on(card_arch))
        .max_by_key(|(target, _)| *target);
    match best {
        Some((_, build)) => Ok(build),
        None => {
            let targets: Vec<_> = builds.iter().map(|build| build.target).collect();
            Err(Error::unsupported(format!(
                "the module {name} is built for {}, and this card is sm_{card_arch}",
                targets.join(", ")
            )))
        }
    }
}

/// What PTX was compiled for. Later targets compare as greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Target {
    /// The compute capability, as major·10 + minor.
    pub arch: u32,
    /// Whether it may use instructions that later architectures lack, as `sm_90a` does.
    is_specific: bool,
}

impl Target {
    /// Reads a name such as `sm_80` or `sm_90a`.
    pub fn parse(name: &str) -> Option<Self> {
        let suffixed = name.strip_prefix("sm_")?;
        let number = suffixed.trim_end_matches(['a', 'f']);
        Some(Self {
            arch: number.parse().ok()?,
            is_specific: number != suffixed,
        })
    }

    fn runs_on(self, card_arch: u32) -> bool {
        if self.is_specific {
            self.arch == card_arch
        } else {
            self.arch <= card_arch
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(targets: &[&'static str], card_arch: u32) -> Result<&'static str> {
        let builds: Vec<_> = targets
            .iter()
            .map(|target| PtxBuild { target, gzip: &[] })
            .collect();
        Ok(best_build("scale", &builds, card_arch)?.target)
    }

    #[test]
    fn the_newest_target_that_runs_is_chosen() {
        let targets = ["sm_90a", "sm_80", "sm_90", "sm_89"];
        for (card_arch, expected) in [(86, "sm_80"), (89, "sm_89"), (90, "sm_90a"), (100, "sm_90")]
        {
            assert_eq!(choose(&targets, card_arch).unwrap(), expected);
        }
    }

    #[test]
    fn a_card_without_a_build_is_unsupported() {
        let Err(Error::Unsupported(reason)) = choose(&["sm_90a"], 100) else {
            panic!("sm_90a code was chosen for sm_100");
        };
        assert_eq!(
            reason,
            "the module scale is built for sm_90a, and this card is sm_100"
        );
    }

    #[test]
    fn a_damaged_build_names_its_file() {
        let build = PtxBuild {
            target: "sm_80",
            gzip: b"not gzip",
        };
        let error = best_ptx("scale", &[build], 80).unwrap_err().to_string();
        assert!(
            error.starts_with("ptx/scale.sm_80.ptx.gz is damaged"),
            "{error}"
        );
    }
}
