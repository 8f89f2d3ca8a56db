//! The report's order, its charts, its baselines, and what it says with only some of the files.

use serde_json::Value;

use super::made_up::{Report, case, mm, mm_of, save, scope, tree, with, work};

fn baseline(case: Value) -> Value {
    with(case, "/is_baseline", true)
}

fn later(case: Value) -> Value {
    with(case, "/timestamp", "2026-02-01T00:00:00")
}

#[test]
fn the_page_has_its_parts_in_order_and_each_link_leads_somewhere() {
    let sweep = [1, 2, 4].map(|m| case("k", m, 12.0 * m as f64));
    let Report(page) = Report::of(&[
        ("new.json", &save(&[later(case("k", 1, 15.0))])),
        ("old.json", &save(&sweep)),
        (
            "profile",
            &tree(vec![scope("decode", 1, vec![mm("k", 1, 15.0)])]),
        ),
    ]);
    let parts = [
        "could be won",
        "<nav",
        "Flame graph",
        "By the time to be won",
        "Scaling with M, in µs, at K=64, N=64",
        "<td>slower</td>",
    ];
    let places = parts.map(|part| page.find(part).unwrap_or_else(|| panic!("no {part}")));
    assert!(places.is_sorted(), "{places:?}");

    let links = Vec::from_iter(page.split("href=\"#").skip(1));
    assert_eq!(links.len(), page.matches("<h2").count());
    for link in links {
        let (id, rest) = link.split_once("\">").unwrap();
        let (title, _) = rest.split_once('<').unwrap();
        assert!(
            page.contains(&format!("<h2 id=\"{id}\">{title}</h2>")),
            "{title}"
        );
    }
}

#[test]
fn a_box_of_the_flame_graph_is_as_wide_as_its_share_of_the_box_above() {
    let starved = mm_of("k", 2, work("launch", 1000, 12.0, 48.0, 0.0));
    let scopes = vec![
        scope("prefill", 1, vec![mm("k", 1, 20.0)]),
        scope("decode", 7, vec![starved]),
    ];
    let Report(page) = Report::of(&[("profile", &tree(scopes))]);
    for (width, class, tip) in [
        (25, "scope", "prefill: 20.000 ms, 25.0%, 1 call"),
        (75, "scope", "decode: 60.000 ms, 75.0%, 7 calls"),
        (20, "kernel", "gemm.mm[k]: 12.000 ms, 15.0%, 1000 calls"),
        (80, "idle", "idle GPU: 48.000 ms, 60.0%"),
    ] {
        let markup = format!(r#"width:{width}.000%"><span class="{class}" title="{tip}""#);
        assert!(page.contains(&markup), "no {markup} in {page}");
    }
}

#[test]
fn the_order_of_the_files_changes_nothing() {
    // The older run lacks M=2, where the newer one's baseline stands.
    let old = save(&[case("fast", 1, 20.0), baseline(case("plain", 1, 40.0))]);
    let new = [
        case("fast", 1, 10.0),
        baseline(case("plain", 1, 50.0)),
        case("fast", 2, 10.0),
        baseline(case("plain", 2, 30.0)),
    ];
    let new = save(&new.map(later));
    let mut files = [("b/run.json", old.as_str()), ("a/run.json", new.as_str())];
    let report = Report::of(&files)
        .says("plain (b/run.json) (baseline) 40.00")
        .says("fast (a/run.json) 10.00 10.00 10.00 0.10 3000.00 4.00x")
        .says("plain (a/run.json) (baseline) 30.00")
        .concludes("From b/run.json to a/run.json: 1 slower, 1 faster, 2 only in new.");
    files.reverse();
    assert!(report.0 == Report::of(&files).0);
}

#[test]
fn a_kernel_that_ran_by_itself_does_not_take_the_baselines_place() {
    let mine = save(&[baseline(case("mine", 1, 12.0))]);
    let rivals = [case("fast", 1, 20.0), baseline(case("plain", 1, 40.0))];
    Report::of(&[("a.json", &mine), ("b.json", &save(&rivals.map(later)))])
        .says("plain (baseline)")
        .omits("mine (baseline)");
}

#[test]
fn a_profile_or_results_alone_get_a_conclusion_and_the_command_for_the_rest() {
    let profile = tree(vec![mm("a", 1, 10.0), mm("b", 2, 30.0)]);
    Report::of(&[("p.hatchet", &profile)])
        .concludes("gemm.mm[b] takes 30.000 ms, which is 75.0% of the kernels' time.")
        .concludes("tokenspeed-bench replay p.hatchet --save run.json");

    let results = [
        case("fast", 1, 20.0),
        baseline(case("plain", 1, 40.0)),
        with(case("bad", 1, 11.0), "/outcome", "wrong"),
    ];
    Report::of(&[("run.json", &save(&results))])
        .concludes("2 of 3 cases passed.")
        .concludes(
            "fast is fastest on 1 of 1 shape. The fastest kernels run at 2.00× the baseline's",
        )
        .concludes("at 50.0% of the hardware's limit")
        .concludes("bad gives a wrong result on 1 shape")
        .concludes("TOKENSPEED_KERNEL_PROFILE=1");
}

#[test]
fn every_name_stays_text() {
    let name = "\"><script>x</script>";
    let starved = mm_of(name, 1, work(name, 1000, 30.0, 9.0, 0.0));
    let profile = tree(vec![scope(
        name,
        1,
        vec![starved, work(name, 1, 900.0, 1.0, 0.0)],
    )]);
    let sweep = [1, 2, 4].map(|m| with(case(name, m, 12.0), "/environment/device", name));
    Report::of(&[
        ("<script>.hatchet", &profile),
        ("<script>1.json", &save(&sweep)),
        ("<script>2.json", &save(&sweep)),
    ])
    .concludes("idle GPU: &quot;&gt;&lt;script&gt;x")
    .omits("<script")
    .omits("\"\">");
}

#[test]
fn empty_files_make_a_page_without_a_figure_that_is_no_number() {
    Report::of(&[
        ("profile", &tree(vec![scope("s", 1, vec![mm("k", 1, 0.0)])])),
        ("e.json", "[]"),
    ])
    .concludes("The profile holds 0.000 us.")
    .omits("NaN")
    .omits("-0.0");
    Report::of(&[("e.json", "[]")]).concludes("0 of 0 cases passed.");
}
