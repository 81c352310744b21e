//! What etcd says of itself, and the changes that a plan can ask of it.

use capstan_api::Kind;
use capstan_runtime::{Action, Precondition, Write};
use serde::Serialize;
use serde_json::{Value, json};

/// Only names the writes, in logs and metrics.
const MEMBER: Kind = Kind::new("", "v3", "EtcdMember", "members");
pub const CORRUPT: &str = "CORRUPT";
/// Marks the learner that has no host. Each member dials this on its own host, where nothing listens.
pub(super) const PLACEHOLDER_URL: &str = "https://127.0.0.1:1";
const PLACEHOLDER: &str = "placeholder";

/// A change to etcd, with the ID of the member that it is about. It is made only just after a [`Confirmation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EtcdChange {
    MoveLeaderTo(u64),
    RemoveMember(u64),
    AddPlaceholder,
    DisarmCorruptAlarm(u64),
}

impl Action for EtcdChange {
    type Output = ();

    fn verb(&self) -> &'static str {
        match self {
            Self::MoveLeaderTo(_) => "move-leader",
            Self::RemoveMember(_) => "remove",
            Self::AddPlaceholder => "add-placeholder",
            Self::DisarmCorruptAlarm(_) => "disarm",
        }
    }
}

/// Probes every member again, and fails unless the result is this report.
#[derive(Clone, Debug, PartialEq)]
pub struct Confirmation(pub Value);

impl Action for Confirmation {
    type Output = ();

    fn verb(&self) -> &'static str {
        "confirm EtcdMember"
    }
}

/// From an etcd that has quorum.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// In order of ID, and without the placeholder.
    pub members: Vec<Member>,
    /// The ID of the learner that Capstan has added to keep any other out.
    pub placeholder: Option<u64>,
    pub leader: Option<u64>,
    /// Such as NOSPACE. etcd refuses writes while it has one.
    pub alarms: Vec<String>,
    /// The IDs that the alarm CORRUPT names: 0 if etcd cannot tell. An alarm outlasts its member's removal.
    pub corrupt: Vec<u64>,
    /// True of etcd before 3.4, and of imitations that give no version.
    pub lacks_learners: bool,
    /// Why the latest change failed, if etcd has been the same since. It is not part of what is compared.
    #[serde(skip)]
    pub failed_change: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Member {
    pub id: u64,
    /// Its Node's. Empty until it has started.
    pub name: String,
    pub is_learner: bool,
    pub health: Health,
    /// What went wrong. The wording varies, so it is not part of what is compared.
    #[serde(skip)]
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Health {
    /// It has answered a linearizable read. So it is in touch with a quorum, and has applied all that is committed.
    Serving,
    /// It answers, but not such a read.
    Stalled,
    /// It answers, but the alarm CORRUPT names it.
    Corrupt,
    Unreachable,
}

impl Member {
    pub fn is_healthy_voter(&self) -> bool {
        self.health == Health::Serving && !self.is_learner
    }

    /// Its name, or else its ID as etcdctl prints it.
    pub fn title(&self) -> String {
        if self.name.is_empty() { format!("{:x}", self.id) } else { self.name.clone() }
    }

    /// What keeps it from being a healthy voter.
    pub fn trouble(&self) -> Option<String> {
        let what = match self.health {
            _ if self.name.is_empty() => "has been added, and has not started".to_owned(),
            _ if self.is_learner => "is still a learner".to_owned(),
            Health::Serving => return None,
            Health::Stalled => format!("has not caught up with a quorum: {}", self.detail),
            Health::Corrupt => format!("has the alarm {CORRUPT}"),
            Health::Unreachable => format!("cannot be reached: {}", self.detail),
        };
        Some(format!("etcd member {} {what}", self.title()))
    }

    pub fn removal(&self) -> Write {
        Write::external(&MEMBER, &self.title(), EtcdChange::RemoveMember(self.id))
    }

    pub fn promotion_to_leader(&self) -> Write {
        Write::external(&MEMBER, &self.title(), EtcdChange::MoveLeaderTo(self.id))
    }
}

impl Report {
    pub fn member_on(&self, node: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == node)
    }

    /// Whether removing the member removes the corruption. etcd finds that by comparing hashes, so it is certain only
    /// if most voters agree. A corrupt leader blames all the others.
    pub fn is_surely_corrupt(&self, member: &Member) -> bool {
        let voters = self.members.iter().filter(|member| !member.is_learner).count();
        self.corrupt.contains(&member.id) && !self.corrupt.contains(&0) && 2 * self.corrupt.len() < voters
    }

    /// Disarms the alarm CORRUPT of a member that has been removed.
    pub fn disarming(&self) -> Option<Write> {
        let is_gone = |id: &&u64| **id != 0 && self.members.iter().all(|member| member.id != **id);
        let id = self.corrupt.iter().find(is_gone)?;
        Some(Write::external(&MEMBER, &format!("{id:x}"), EtcdChange::DisarmCorruptAlarm(*id)))
    }

    pub fn placeholder_addition() -> Write {
        Write::external(&MEMBER, PLACEHOLDER, EtcdChange::AddPlaceholder)
    }

    pub fn placeholder_removal(&self) -> Option<Write> {
        Some(Write::external(&MEMBER, PLACEHOLDER, EtcdChange::RemoveMember(self.placeholder?)))
    }

    /// Every write that is safe only because of this report must require this.
    pub fn confirmation(&self) -> Precondition {
        Precondition::external(Confirmation(json!(self)))
    }
}
