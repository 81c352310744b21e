//! The writes that the API server saw, from its audit log.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use parking_lot::Mutex;
use serde_json::Value;

use super::Management;

/// Follows the log from its present end. It must be read at least once between two rotations.
pub struct Tail {
    path: PathBuf,
    log: BufReader<File>,
    /// The API server may be in the middle of it.
    line: String,
}

impl Tail {
    pub fn of(management: &Management) -> Self {
        let mut log = File::open(&management.audit_log).unwrap();
        log.seek(SeekFrom::End(0)).unwrap();
        Self { path: management.audit_log.clone(), log: BufReader::new(log), line: String::new() }
    }

    /// The events since the last call whose lines contain `text`.
    pub fn events(&mut self, text: &str) -> Vec<Value> {
        let (Self { path, log, line }, mut events) = (self, Vec::new());
        loop {
            let own = log.get_ref().metadata().unwrap().ino();
            let is_rotated = path.metadata().is_ok_and(|now| now.ino() != own);
            while log.read_line(line).unwrap() > 0 && line.ends_with('\n') {
                if line.contains(text) {
                    events.push(serde_json::from_str(line).unwrap());
                }
                line.clear();
            }
            if !is_rotated {
                return events;
            }
            *log = BufReader::new(File::open(&path).unwrap());
        }
    }
}

/// Picks the events of a namespace's ServiceAccounts.
pub fn accounts_of(namespace: &str) -> String {
    format!(r#""username":"system:serviceaccount:{namespace}:"#)
}

pub fn is_dry_run(event: &Value) -> bool {
    event["requestURI"].as_str().unwrap().contains("dryRun=")
}

/// With its subresource.
pub fn resource(event: &Value) -> String {
    let parts = ["resource", "subresource"].into_iter().filter_map(|name| event["objectRef"][name].as_str());
    parts.collect::<Vec<&str>>().join("/")
}

/// The writes of one namespace's ServiceAccounts.
pub struct Audit {
    accounts: String,
    reading: Mutex<(Tail, Vec<String>)>,
}

impl Audit {
    pub fn of(management: &Management, namespace: &str) -> Self {
        Self { accounts: accounts_of(namespace), reading: Mutex::new((Tail::of(management), Vec::new())) }
    }

    /// Dry runs are left out.
    pub fn writes(&self) -> Vec<String> {
        let (tail, writes) = &mut *self.reading.lock();
        writes.extend(tail.events(&self.accounts).iter().filter(|event| !is_dry_run(event)).map(describe));
        writes.clone()
    }
}

fn describe(event: &Value) -> String {
    let (verb, code) = (event["verb"].as_str().unwrap(), &event["responseStatus"]["code"]);
    format!("{verb} {} {} {code}", resource(event), event["objectRef"]["name"].as_str().unwrap_or("-"))
}
