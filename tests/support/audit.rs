//! The writes of one namespace's ServiceAccounts, from the API server's audit log.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};

use parking_lot::Mutex;
use serde_json::Value;

use super::Management;

pub struct Audit {
    user_field: String,
    reading: Mutex<Reading>,
}

struct Reading {
    log: BufReader<File>,
    /// The API server may be in the middle of it.
    line: String,
    writes: Vec<String>,
}

impl Audit {
    pub fn of(management: &Management, namespace: &str) -> Self {
        let mut log = File::open(&management.audit_log).unwrap();
        log.seek(SeekFrom::End(0)).unwrap();
        Self {
            user_field: format!(r#""username":"system:serviceaccount:{namespace}:"#),
            reading: Mutex::new(Reading {
                log: BufReader::new(log),
                line: String::new(),
                writes: Vec::new(),
            }),
        }
    }

    /// Dry runs are left out.
    pub fn writes(&self) -> Vec<String> {
        let Reading { log, line, writes } = &mut *self.reading.lock();
        while log.read_line(line).unwrap() > 0 && line.ends_with('\n') {
            if line.contains(&self.user_field) && !line.contains("dryRun=") {
                writes.push(describe(&serde_json::from_str(line).unwrap()));
            }
            line.clear();
        }
        writes.clone()
    }
}

fn describe(event: &Value) -> String {
    let field = |name: &str| event["objectRef"][name].as_str();
    let resource: Vec<&str> = ["resource", "subresource"].into_iter().filter_map(field).collect();
    let (verb, code) = (event["verb"].as_str().unwrap(), &event["responseStatus"]["code"]);
    format!("{verb} {} {} {code}", resource.join("/"), field("name").unwrap_or("-"))
}
