//! Other people's programs, installed once from conda-forge into the cache that the sandbox uses.

use std::env;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

/// Program, package and version.
const PINNED: [(&str, &str, &str); 4] = [
    ("minio", "minio-server", "2025.01.20.14.49.07"),
    ("kubernetes", "kubernetes-server", "1.33.4"),
    ("helm", "kubernetes-helm", "4.2.0"),
    ("prometheus", "prometheus", "2.34.0"),
];

/// The path of a program in [`PINNED`].
pub fn tool(program: &str) -> PathBuf {
    let (_, package, version) = PINNED.iter().find(|pin| pin.0 == program).expect("the tool is not pinned");
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let cache = cache.unwrap_or_else(|| env::home_dir().unwrap().join(".cache")).join("capstan");
    let prefix = cache.join(format!("{program}-{version}"));
    let complete = prefix.join("complete");

    fs::create_dir_all(&cache).unwrap();
    let lock = File::open(&cache).unwrap();
    if !complete.exists() {
        lock.lock().unwrap();
    }
    if !complete.exists() {
        // An interrupted install may have left it.
        fs::remove_dir_all(&prefix).ok();
        let install = |installer| {
            Command::new(installer)
                .args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"])
                .arg("--prefix")
                .arg(&prefix)
                .arg(format!("{package}=={version}"))
                .output()
        };
        let output =
            install("micromamba").or_else(|_| install("conda")).expect("micromamba or conda is needed");
        assert!(output.status.success(), "installing {package}: {}", String::from_utf8_lossy(&output.stderr));
        fs::write(complete, "").unwrap();
    }
    prefix.join("bin").join(program)
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?} failed:\n{out}{err}");
    out
}
