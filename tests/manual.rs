//! The manual against the product. `make manual` checks its links.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use regex::Regex;

use crate::support::scratch::{Scratch, succeed};
use crate::support::{CAPSTAN, output};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// The paths of the pages in `folder` and below, relative to it.
fn pages(folder: &Path) -> BTreeSet<String> {
    let found = output(Command::new("find").arg(folder).args(["-name", "*.md", "-printf", "%P\\n"]));
    found.lines().map(str::to_owned).collect()
}

#[test]
fn the_generated_pages_are_up_to_date() {
    let (generated, committed) = (tempfile::tempdir().unwrap(), Path::new(CHECKOUT).join("docs/reference"));
    output(Command::new(CAPSTAN).args(["reference", "--dir"]).arg(generated.path()));
    assert_eq!(pages(&generated.path().join("api")), pages(&committed.join("api")));
    for page in pages(generated.path()) {
        let [new, old] =
            [generated.path(), &committed].map(|folder| fs::read_to_string(folder.join(&page)).ok());
        assert!(new == old, "{page} is out of date: run make reference");
    }
}

#[test]
fn every_page_is_in_the_book() {
    let mut missing = pages(&Path::new(CHECKOUT).join("docs"));
    missing.retain(|page| !include_str!("../docs/SUMMARY.md").contains(&format!("]({page})")));
    assert_eq!(Vec::from_iter(missing), ["SUMMARY.md"]);
}

#[test]
fn every_annotation_is_listed() {
    let (_, names) = include_str!("../src/meta/names.rs").split_once("pub mod annotation").unwrap();
    let (names, _) = names.split_once("\n}").unwrap();
    let constant = Regex::new(r#": &str =\s+"(.*)";"#).unwrap();
    let mut names = Vec::from_iter(constant.captures_iter(names).map(|found| found[1].to_owned()));
    assert!(names.len() > 50, "{names:?}");
    names.retain(|name| !include_str!("../docs/reference/annotations.md").contains(name));
    assert_eq!(names, [""; 0]);
}

mod long {
    use super::*;

    /// Runs a page's commands, and returns what they printed. With ARCHIVE, this runs in that archive of `make dist`, and
    /// uses nothing from the checkout.
    fn follow(page: &str, sandbox_flags: &str) -> String {
        let scratch = Scratch::new();
        let mut programs = PathBuf::from(CAPSTAN).parent().unwrap().to_owned();
        if let Some(archive) = std::env::var_os("ARCHIVE") {
            output(
                Command::new("tar")
                    .args(["--strip-components=1", "-xf"])
                    .arg(archive)
                    .arg("-C")
                    .arg(&scratch.root),
            );
            programs.clone_from(&scratch.root);
        } else {
            output(
                Command::new("cp").args(["-r", "docs", "config"]).arg(&scratch.root).current_dir(CHECKOUT),
            );
        }
        let text = fs::read_to_string(scratch.root.join("docs").join(page)).unwrap();
        let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
        // The first block starts the sandbox, and the reader pastes what that prints.
        let start = r#"up=$("$0/capstan" sandbox up $1); eval "$(grep '^ *export ' <<<"$up")""#;
        let script = format!("set -eo pipefail\n{start}\n{}", String::from_iter(blocks.skip(1)));
        let mut shell = Command::new("bash");
        shell
            .args(["-c", &script])
            .arg(programs)
            .arg(sandbox_flags)
            .env("CAPSTAN_SANDBOX_DIR", &scratch.dir)
            .current_dir(&scratch.root);
        let printed = succeed(&mut shell);
        println!("{printed}");
        assert!(!scratch.dir.exists());
        printed
    }

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn the_tutorial_runs_to_its_end() {
        let printed = follow("tutorial.md", "");
        for expected in [
            "2 Clusters: 2 converged.",
            "3 Machines replaced",
            "version from v1.33.4 to v1.34.3",
            "Remediation",
        ] {
            assert!(printed.contains(expected), "it did not print {expected}");
        }
    }

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn the_guide_to_rotation_runs_to_its_end() {
        let printed = follow("guides/rotation.md", "--no-example");
        for expected in
            ["Trusted", "The last rotation is complete.", "The old certificate is refused.", "control-plane"]
        {
            assert!(printed.contains(expected), "it did not print {expected}");
        }
    }

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn the_guide_to_fleet_rollouts_runs_to_its_end() {
        let printed = follow("guides/fleet-rollout.md", "--no-example");
        for expected in [
            "in wave rest of RolloutPlan standard, after an approval",
            "Wave rest needs an approval",
            "Cluster default/dev of wave canary failed",
            "Freeze audit of FleetPolicy rings delays rollouts until 2036-01-05T21:00:00Z",
        ] {
            assert!(printed.contains(expected), "it did not print {expected}");
        }
        let differences = Vec::from_iter(printed.lines().filter(|line| line.starts_with(['<', '>'])));
        assert!(
            matches!(differences[..], [gone] if gone.starts_with("< machine.cluster.x-k8s.io/dev-")),
            "{differences:?}"
        );
    }
}
