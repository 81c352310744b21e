//! Probes every member of one etcd cluster and builds a [`Report`]. Connections are reused between probes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use capstan_api::pki::{Algorithm, Authority, KeyPair, Subject};
use capstan_api::version::{self, Version};
use capstan_api::{SignedDuration, Timestamp};
use capstan_runtime::ApiClient;
use futures::future::join_all;

use super::Timeouts;
use super::messages::{Member as ListedMember, StatusResponse};
use super::report::{CORRUPT, Health, Member, PLACEHOLDER_URL, Report};
use super::session::Session;
use crate::tunnel::TlsSettings;

/// etcd recommends seven at most. A longer list must not cost a connection for each entry.
pub(super) const MAX_MEMBERS: usize = 32;
const FIRST_VERSION_WITH_LEARNERS: Version = Version::new(3, 4, 0);
const CLIENT_LIFETIME: SignedDuration = SignedDuration::from_hours(48);

pub(super) struct Prober {
    timeouts: Timeouts,
    tls: Option<CachedTls>,
    /// The open connections, by Node name.
    sessions: BTreeMap<String, Session>,
}

/// TLS settings with a client certificate that Capstan has issued to itself.
struct CachedTls {
    tls: TlsSettings,
    /// The CA that signed the client certificate.
    authority: KeyPair,
    renew_at: Timestamp,
}

/// What one member replied to a probe.
struct Answer {
    status: StatusResponse,
    /// Why the member does not serve linearizable reads, or `None` if it does.
    stall: Option<String>,
    members: Vec<ListedMember>,
}

impl Answer {
    fn member_id(&self) -> Option<u64> {
        self.status.header.as_ref().map(|header| header.member_id)
    }

    fn cluster_id(&self) -> Option<u64> {
        self.status.header.as_ref().map(|header| header.cluster_id)
    }
}

impl Prober {
    pub(super) fn new(timeouts: Timeouts) -> Self {
        Self { timeouts, tls: None, sessions: BTreeMap::new() }
    }

    pub(super) fn disconnect(&mut self) {
        self.sessions.clear();
    }

    /// The connection that the last probe used.
    pub(super) fn session(&self, member: &Member) -> Result<&Session> {
        self.sessions.get(&member.name).with_context(|| format!("{} cannot be reached", member.title()))
    }

    /// Probes the members on `nodes`, and then any other members that those list. The outermost message of an error is
    /// a fixed text that names the kind of failure, so that callers can compare it.
    pub(super) async fn probe(
        &mut self,
        client: &ApiClient,
        authority: &KeyPair,
        nodes: &[String],
    ) -> Result<Report> {
        let tls = self.tls(authority)?;
        let mut answers = self.probe_members(client, &tls, nodes.iter().cloned().collect()).await;
        let listed = authoritative_answer(&answers)?.members.iter().map(|member| member.name.clone());
        let others = listed.filter(|name| !name.is_empty() && !answers.contains_key(name)).collect();
        answers.extend(self.probe_members(client, &tls, others).await);
        self.sessions.retain(|node, _| answers.contains_key(node));
        report(&answers)
    }

    fn tls(&mut self, authority: &KeyPair) -> Result<TlsSettings> {
        let now = Timestamp::now();
        if let Some(cached) = &self.tls
            && cached.authority == *authority
            && now < cached.renew_at
        {
            return Ok(cached.tls.clone());
        }
        let tls = client_tls(authority)?;
        let renew_at = now + CLIENT_LIFETIME / 2;
        self.tls = Some(CachedTls { tls: tls.clone(), authority: authority.clone(), renew_at });
        Ok(tls)
    }

    async fn probe_members(
        &mut self,
        client: &ApiClient,
        tls: &TlsSettings,
        nodes: BTreeSet<String>,
    ) -> Answers {
        let timeouts = self.timeouts;
        let probes = nodes.into_iter().take(MAX_MEMBERS).map(|node| {
            let kept = self.sessions.remove(&node);
            async move { (probe_member(client, tls, &node, kept, timeouts).await, node) }
        });
        let mut answers = Answers::new();
        for (result, node) in join_all(probes.collect::<Vec<_>>()).await {
            let answer = result.map(|(answer, session)| {
                if let Some(session) = session {
                    self.sessions.insert(node.clone(), session);
                }
                answer
            });
            answers.insert(node, answer.map_err(|error| format!("{error:#}")));
        }
        answers
    }
}

/// Issues a client certificate with etcd's CA.
pub(super) fn client_tls(authority: &KeyPair) -> Result<TlsSettings> {
    let subject = Subject::Client { name: "cluster-api.x-k8s.io", groups: &[] };
    let certificate = Authority::load(authority)?.issue(
        subject,
        Algorithm::EcdsaP256,
        CLIENT_LIFETIME,
        Timestamp::now(),
    )?;
    Ok(TlsSettings::new(&authority.certificate, Some(&certificate))?.requiring_http2())
}

/// Each member's reply, or the reason why it gave none, by Node name.
type Answers = BTreeMap<String, Result<Answer, String>>;

/// Probes one member, and returns the session too if it can be reused.
///
/// A reused connection breaks when the API server that forwards it stops, and a read fails when the leader changes.
/// Neither shows that the member is unhealthy, so a failure on `kept` is retried on a new connection.
async fn probe_member(
    client: &ApiClient,
    tls: &TlsSettings,
    node: &str,
    kept: Option<Session>,
    timeouts: Timeouts,
) -> Result<(Answer, Option<Session>)> {
    if let Some(session) = kept
        && let Ok(answer @ Answer { stall: None, .. }) = query(&session).await
    {
        return Ok((answer, Some(session)));
    }
    let session = Session::open(client, tls, node, timeouts).await?;
    let answer = query(&session).await?;
    let is_usable = answer.stall.is_none();
    Ok((answer, is_usable.then_some(session)))
}

async fn query(session: &Session) -> Result<Answer> {
    let status = session.status().await?;
    if status.is_learner {
        return Ok(Answer { status, stall: Some("it is a learner".to_owned()), members: Vec::new() });
    }
    let stall = match session.check_quorum().await {
        Ok(()) => None,
        Err(_) if status.leader == 0 => Some("it has no leader".to_owned()),
        Err(error) => Some(format!("{error:#}")),
    };
    Ok(Answer { status, stall, members: session.members().await? })
}

/// The reply to base the report on. A member that is in touch with a quorum is preferred, and among those the leader.
fn authoritative_answer(answers: &Answers) -> Result<&Answer> {
    let answered = answers.values().flatten().filter(|answer| !answer.members.is_empty());
    let rank = |answer: &&Answer| (answer.stall.is_none(), Some(answer.status.leader) == answer.member_id());
    let Some(best) = answered.max_by_key(rank) else {
        match answers.iter().find_map(|(node, answer)| Some((node, answer.as_ref().err()?))) {
            Some((node, cause)) => return Err(anyhow!("{node}: {cause}").context("No etcd member answers")),
            None => bail!("No etcd member is known, as no Machine has a Node with one"),
        }
    };
    let is_same_cluster = |answer: &Answer| answer.cluster_id() == best.cluster_id();
    ensure!(
        answers.values().flatten().all(is_same_cluster),
        "The Machines belong to different etcd clusters"
    );
    Ok(best)
}

fn report(answers: &Answers) -> Result<Report> {
    let authoritative = authoritative_answer(answers)?;
    if let Some(stall) = &authoritative.stall {
        return Err(anyhow!("{stall}").context("No etcd member that answers is in touch with a quorum"));
    }
    // Alarms are read from the members' status. The call that lists alarms goes through the raft log, and so would
    // write to every member's disk.
    let errors = answers.values().flatten().flat_map(|answer| &answer.status.errors);
    let raised: BTreeSet<(&str, u64)> = errors.filter_map(|error| parse_alarm(error)).collect();
    let corrupt: Vec<u64> = raised.iter().filter(|(name, _)| *name == CORRUPT).map(|(_, id)| *id).collect();
    let mut alarms: Vec<String> = raised.iter().map(|(name, _)| (*name).to_owned()).collect();
    alarms.dedup();

    let member = |listed: &ListedMember| {
        let (health, detail) = match answers.get(&listed.name) {
            Some(Ok(answer)) if answer.member_id().is_some_and(|id| id != listed.id) => {
                (Health::Unreachable, "another member answers in its place".to_owned())
            }
            Some(Ok(_)) if corrupt.contains(&listed.id) => (Health::Corrupt, String::new()),
            Some(Ok(Answer { stall: None, .. })) => (Health::Serving, String::new()),
            Some(Ok(Answer { stall: Some(why), .. })) => (Health::Stalled, why.clone()),
            Some(Err(why)) => (Health::Unreachable, why.clone()),
            None => (Health::Unreachable, String::new()),
        };
        Member { id: listed.id, name: listed.name.clone(), is_learner: listed.is_learner, health, detail }
    };
    let (placeholders, real): (Vec<&ListedMember>, Vec<&ListedMember>) = authoritative
        .members
        .iter()
        .partition(|listed| listed.is_learner && listed.peer_urls == [PLACEHOLDER_URL]);
    let mut members: Vec<Member> = real.into_iter().map(member).collect();
    members.sort_by_key(|member| member.id);
    Ok(Report {
        members,
        placeholder: placeholders.first().map(|listed| listed.id),
        leader: Some(authoritative.status.leader).filter(|id| *id != 0),
        alarms,
        corrupt,
        lacks_learners: version::parse(&authoritative.status.version)
            .is_none_or(|it| it < FIRST_VERSION_WITH_LEARNERS),
    })
}

/// Parses the alarm's name and the member's ID from `memberID:2 alarm:NOSPACE`. etcd omits `memberID` if it is 0.
pub(super) fn parse_alarm(error: &str) -> Option<(&str, u64)> {
    let field = |name: &str| error.split_once(name)?.1.split_whitespace().next();
    Some((field("alarm:")?, field("memberID:").and_then(|id| id.parse().ok()).unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etcd::messages::ResponseHeader;

    fn status(leader: u64, errors: &[&str]) -> StatusResponse {
        let errors = errors.iter().map(|error| error.to_string()).collect();
        StatusResponse { leader, errors, version: "3.5.21".to_owned(), ..StatusResponse::default() }
    }

    fn answer(
        id: u64,
        mut status: StatusResponse,
        stall: Option<&str>,
        listed: &[(u64, &str)],
    ) -> Result<Answer, String> {
        status.header.get_or_insert_default().member_id = id;
        let members = listed.iter().map(|&(id, name)| ListedMember {
            id,
            name: name.to_owned(),
            ..ListedMember::default()
        });
        Ok(Answer { status, stall: stall.map(str::to_owned), members: members.collect() })
    }

    #[test]
    fn a_member_that_is_cut_off_is_not_believed_and_an_impostor_is_not_healthy() {
        let (current, led) = ([(1, "a"), (2, "b"), (3, "c"), (4, "")], status(1, &[]));
        let answers = Answers::from([
            ("a".into(), answer(1, status(1, &["memberID:2 alarm:NOSPACE "]), None, &current)),
            ("b".into(), answer(2, status(2, &[]), Some("no reply in time"), &[(2, "b"), (9, "z")])),
            ("c".into(), answer(7, led, None, &current)),
        ]);
        let report = report(&answers).unwrap();
        let healths: Vec<Health> = report.members.iter().map(|member| member.health).collect();
        assert_eq!(healths, [Health::Serving, Health::Stalled, Health::Unreachable, Health::Unreachable]);
        assert_eq!((report.leader, report.alarms), (Some(1), vec!["NOSPACE".to_owned()]));
    }

    #[test]
    fn corruption_is_traced_to_a_member_where_etcd_names_one() {
        let errors = status(1, &["memberID:2 alarm:CORRUPT ", "alarm:CORRUPT ", "no leader"]);
        let listed = [(1, "a"), (2, "b")];
        let answers = listed.map(|(id, name)| (name.to_owned(), answer(id, errors.clone(), None, &listed)));
        let report = report(&answers.into()).unwrap();
        assert_eq!([report.members[0].health, report.members[1].health], [Health::Serving, Health::Corrupt]);
        assert_eq!((report.alarms, report.corrupt), (vec![CORRUPT.to_owned()], vec![0, 2]));
    }

    #[test]
    fn an_emulator_that_gives_no_header_or_version_is_healthy_and_lacks_learners() {
        let mut emulator = answer(1, status(1, &[]), None, &[(1, "a")]).unwrap();
        let real = answer(1, emulator.status.clone(), None, &[(1, "a")]);
        assert!(!report(&[("a".into(), real)].into()).unwrap().lacks_learners);
        emulator.status = StatusResponse { leader: 1, ..StatusResponse::default() };
        let report = report(&[("a".into(), Ok(emulator))].into()).unwrap();
        assert!(report.members[0].is_healthy_voter() && report.lacks_learners);
    }

    #[test]
    fn members_of_two_clusters_give_no_report() {
        let sole_member = |id: u64, name| {
            let header = Some(ResponseHeader { cluster_id: id, member_id: id, revision: 1 });
            answer(id, StatusResponse { header, ..status(id, &[]) }, None, &[(id, name)])
        };
        let answers = Answers::from([("a".into(), sole_member(1, "a")), ("b".into(), sole_member(2, "b"))]);
        assert!(report(&answers).unwrap_err().to_string().contains("different etcd clusters"));
    }
}
