//! Flags of upstream's managers that have no effect here. They are accepted, so that existing manifests start.

use clap::{Arg, ArgAction, ArgMatches, Command};

const WITH_VALUE: [&str; 9] = [
    "clustercache-concurrency",
    "etcd-client-log-level",
    "log-flush-frequency",
    "log-json-info-buffer-size",
    "log-text-info-buffer-size",
    "profiler-address",
    "sync-period",
    "tls-cipher-suites",
    "vmodule",
];
const SWITCHES: [&str; 3] = ["contention-profiling", "log-json-split-stream", "log-text-split-stream"];

/// The ignored flags that the user has given.
pub(super) struct IgnoredFlags(pub Vec<String>);

impl clap::Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).hide(true).action(ArgAction::Append);
        let switch = |name| flag(name).num_args(0..=1).require_equals(true).default_missing_value("true");
        command.args(WITH_VALUE.map(flag)).args(SWITCHES.map(switch))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for IgnoredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = WITH_VALUE.iter().chain(&SWITCHES).filter(|name| matches.contains_id(name));
        Ok(Self(given.map(|name| format!("--{name}")).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}
