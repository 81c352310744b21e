//! The state of an etcd cluster as a probe found it, and the changes to etcd that a plan can contain.

use capstan_api::Kind;
use capstan_runtime::{Action, Precondition, Write};
use serde::Serialize;
use serde_json::{Value, json};

/// This is not a real API kind. It only labels etcd writes in logs and metrics.
const MEMBER: Kind = Kind::new("", "v3", "EtcdMember", "members");
pub const CORRUPT: &str = "CORRUPT";
/// The peer URL that identifies the placeholder, a learner that has no host. Each member dials this address on its own
/// host, where nothing listens.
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

/// The members and alarms of an etcd cluster. A report exists only while the cluster has quorum.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// In order of ID, and without the placeholder.
    pub members: Vec<Member>,
    /// The ID of the placeholder: a learner that Capstan adds so that etcd refuses any other learner.
    pub placeholder: Option<u64>,
    pub leader: Option<u64>,
    /// The names of the active alarms, such as NOSPACE. etcd refuses writes while an alarm is active.
    pub alarms: Vec<String>,
    /// The member IDs that CORRUPT alarms name. The ID is 0 if etcd cannot tell which member is corrupt. An alarm stays
    /// active after its member is removed.
    pub corrupt: Vec<u64>,
    /// Whether learners are unsupported. That is true of etcd before 3.4, and of emulators that report no version.
    pub lacks_learners: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Member {
    pub id: u64,
    /// The name of the member's Node. It is empty until the member has started.
    pub name: String,
    pub is_learner: bool,
    pub health: Health,
    /// Why the member is unhealthy. The wording varies between probes, so a [`Confirmation`] does not compare this.
    #[serde(skip)]
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Health {
    /// The member answered a linearizable read, so it is in touch with a quorum and has applied all committed entries.
    Serving,
    /// The member answers, but cannot serve a linearizable read.
    Stalled,
    /// The member answers, but a CORRUPT alarm names it.
    Corrupt,
    Unreachable,
}

impl Member {
    pub fn is_healthy_voter(&self) -> bool {
        self.health == Health::Serving && !self.is_learner
    }

    /// The member's name or, if it has none, its ID as etcdctl prints it.
    pub fn title(&self) -> String {
        if self.name.is_empty() { format!("{:x}", self.id) } else { self.name.clone() }
    }

    /// A message that says why the member is not a healthy voter, or `None` if it is one.
    pub fn problem(&self) -> Option<String> {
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

    pub fn leadership_transfer(&self) -> Write {
        Write::external(&MEMBER, &self.title(), EtcdChange::MoveLeaderTo(self.id))
    }
}

impl Report {
    pub fn member_on(&self, node: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == node)
    }

    /// Whether removing the member is certain to remove the corruption. etcd detects corruption by comparing hashes,
    /// and a corrupt leader blames all the other members. So an alarm is trusted only if a majority of the voters is
    /// not blamed.
    pub fn is_surely_corrupt(&self, member: &Member) -> bool {
        let voters = self.members.iter().filter(|member| !member.is_learner).count();
        self.corrupt.contains(&member.id) && !self.corrupt.contains(&0) && 2 * self.corrupt.len() < voters
    }

    /// The write that disarms the CORRUPT alarm of a member that has been removed, if there is such an alarm.
    pub fn alarm_disarm(&self) -> Option<Write> {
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

    /// A precondition that this report is still true. Every write that is safe only because of the report must require
    /// it.
    pub fn confirmation(&self) -> Precondition {
        Precondition::external(Confirmation(json!(self)))
    }
}
