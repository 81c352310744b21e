//! A snapshot's name, such as `20270101-053000-1f3a9c0e`: the time in UTC, and a digest of the cluster's ID.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, digest};
use capstan_api::Timestamp;
use data_encoding::HEXLOWER;

const TIME_FORMAT: &str = "%Y%m%d-%H%M%S";

/// Names sort by time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapshotName {
    pub taken_at: Timestamp,
    /// Tells a cluster from an earlier one of the same name.
    pub(crate) origin: [u8; 4],
}

impl SnapshotName {
    pub fn new(cluster_id: &str, now: Timestamp) -> Self {
        let origin =
            digest(&SHA256, cluster_id.as_bytes()).as_ref().first_chunk().copied().unwrap_or_default();
        Self { taken_at: Timestamp::from_second(now.as_second()).unwrap_or(now), origin }
    }

    pub fn is_of_same_cluster(self, other: Self) -> bool {
        self.origin == other.origin
    }
}

impl fmt::Display for SnapshotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.taken_at.strftime(TIME_FORMAT), HEXLOWER.encode(&self.origin))
    }
}

impl FromStr for SnapshotName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (time, origin) = text.rsplit_once('-')?;
            let taken_at = Timestamp::strptime(format!("{TIME_FORMAT}%z"), format!("{time}+0000")).ok()?;
            Some(Self { taken_at, origin: HEXLOWER.decode(origin.as_bytes()).ok()?.try_into().ok()? })
        };
        parse()
            .filter(|name| name.to_string() == text)
            .ok_or("a snapshot has a name such as 20270101-053000-1f3a9c0e")
    }
}
