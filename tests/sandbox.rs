//! The sandbox, used as a person would: through `capstan` and kubectl.

mod authority;
mod class;
mod example;
mod extension;
mod healing;
mod hosts;
mod recording;
mod rollout;
mod rotation;
mod snapshots;
mod upgrade;

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use crate::support::scratch::{Scratch, fail, succeed};
use crate::support::{eventually, management, signal};

#[test]
fn an_interrupted_up_leaves_no_process() {
    // It installs the programs.
    management();
    let scratch = Scratch::new();
    for name in ["INT", "TERM"] {
        let up = scratch.sandbox("up").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        eventually(|| {
            let is_under_way = scratch.processes().iter().any(|line| line.contains("kube-apiserver"));
            is_under_way.then_some(()).ok_or("the API server to start".to_owned())
        });
        signal(name, up.id().into());
        let output = up.wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).ends_with("error: interrupted\n"), "{output:?}");
        assert_eq!(scratch.processes(), [""; 0]);
    }
}

#[test]
fn a_failed_up_says_why_and_leaves_no_process_and_down_spares_the_users_files() {
    let scratch = Scratch::new();
    let bin_dir = scratch.script("bin/kube-apiserver", "echo out of luck; exit 1").with_file_name("");
    for program in ["etcd", "kube-controller-manager", "kube-scheduler", "kubeadm", "kubectl"] {
        symlink(management().bin_dir.join(program), bin_dir.join(program)).unwrap();
    }
    scratch.script("sand box/notes", "");
    let error = fail(scratch.sandbox("up").env("CAPSTAN_SANDBOX_BIN_DIR", &bin_dir));
    assert!(error.contains("error: kube-apiserver stopped (out of luck). Its log is "), "{error}");
    assert_eq!(scratch.processes(), [""; 0]);

    succeed(&mut scratch.sandbox("down"));
    let left: Vec<_> = fs::read_dir(&scratch.dir).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(left, ["notes"]);
}

#[test]
fn a_folder_that_is_not_a_sandbox_is_left_alone() {
    let scratch = Scratch::new();
    assert!(succeed(&mut scratch.sandbox("down")).starts_with("There is no sandbox"));
    let precious = scratch.script("sand box/clusters/production.yaml", "");
    assert!(fail(&mut scratch.sandbox("down")).contains("is not a sandbox, so nothing was removed"));
    assert!(fail(&mut scratch.sandbox("status")).contains("there is no sandbox"));
    assert!(fail(&mut scratch.sandbox("up")).contains("its `clusters` is in the way"));
    assert!(precious.exists());
}

#[test]
fn installing_needs_a_package_manager_and_starts_afresh_after_a_failure() {
    let scratch = Scratch::new();
    let up = || {
        let mut up = scratch.sandbox("up");
        up.env_remove("CAPSTAN_SANDBOX_BIN_DIR").env("XDG_CACHE_HOME", scratch.root.join("cache"));
        fail(up.env("PATH", scratch.root.join("bin")))
    };
    let error = up();
    assert!(error.contains("micromamba or conda") && error.contains("https://"), "{error}");
    assert_eq!(error.lines().count(), 1);

    // Like the real one, it will not install over what is there.
    let installer =
        r#"until [ "$1" = --prefix ]; do shift; done; /bin/mkdir "$2" && echo offline >&2; exit 1"#;
    scratch.script("bin/conda", installer);
    for _ in 0..2 {
        let error = up();
        assert!(error.ends_with("conda failed: offline\n"), "{error}");
    }
    assert!(!scratch.dir.exists());
}
