//! `capstan rollout`: shows a RolloutPlan's progress, and drives it. Each command that changes something edits one field of
//! the plan's spec, as could be done in Git.

mod report;

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{anyhow, bail, ensure};
use capstan_api::fleet::{Approval, RolloutPlan};
use capstan_api::names::condition;
use capstan_api::{Index, Key, MetaExt, Timestamp};
use capstan_fleet::reason;
use capstan_runtime::{Cache, View};

use self::report::Report;
use crate::cli::output::Format;
use crate::cli::screen::{Changes, Screen};
use crate::cli::target::{self, ConnectionArgs};
use crate::cli::text::sanitize;

/// The reasons of the blockers that an approval lifts.
const APPROVABLE: [&str; 3] = [reason::APPROVAL, reason::UNPROVEN, reason::WAVE_EMPTY];

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each wave's progress, and what it waits for.
    Status {
        #[command(flatten)]
        target: PlanArgs,
        /// Keep showing the plan as it changes.
        #[arg(short, long)]
        watch: bool,
        /// The output format.
        #[arg(short, long, value_enum, default_value = "text")]
        output: Format,
    },
    /// Let a change reach a wave that is waiting for an approval.
    Approve {
        #[command(flatten)]
        target: PlanArgs,
        /// The wave.
        #[arg(long, value_name = "NAME")]
        wave: String,
        /// The ClassRevision or the version [default: the one that the wave is waiting to have approved].
        #[arg(long, value_name = "NAME")]
        change: Option<String>,
    },
    /// Lift a halt, and accept the failures so far.
    Resume {
        #[command(flatten)]
        target: PlanArgs,
    },
}

#[derive(clap::Args)]
struct PlanArgs {
    /// The RolloutPlan's name.
    plan: String,
    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Status { target, watch, output } => target.show(Screen::new(output, watch), watch).await,
            Command::Approve { target, wave, change } => {
                target.edit(|plan| approve(plan, &wave, change.as_deref())).await
            }
            Command::Resume { target } => target.edit(resume).await,
        }
    }
}

impl PlanArgs {
    async fn connect(&self) -> anyhow::Result<(Cache, Key)> {
        let (client, namespace) = self.connection.locate().await?;
        Ok((Cache::new(client, &namespace), Key::new(namespace, &self.plan)))
    }

    async fn show(&self, mut screen: Screen, is_watching: bool) -> anyhow::Result<()> {
        let ((cache, key), changes) = (self.connect().await?, Changes::default());
        loop {
            let view = changes.view(&cache);
            let report = Report::of(&*read(&view, &key).await?);
            screen.show(&report)?;
            if !is_watching {
                return Ok(());
            }
            screen.refresh_until(&changes, &report).await?;
        }
    }

    /// `change` returns the sentence to print.
    async fn edit(&self, change: impl Fn(&mut RolloutPlan) -> anyhow::Result<String>) -> anyhow::Result<()> {
        let (cache, key) = self.connect().await?;
        // If there is no such plan, this names those that there are.
        read(&View::new(&cache, Arc::new(|| {})), &key).await?;
        let done = target::edit(cache.client(), &key, change).await?;
        Ok(writeln!(io::stdout(), "{}", sanitize(&done))?)
    }
}

async fn read(view: &View, key: &Key) -> anyhow::Result<Arc<RolloutPlan>> {
    if let Some(plan) = view.get::<RolloutPlan>(key).await? {
        return Ok(plan);
    }
    let others = view.find::<RolloutPlan>(Index::namespace(&key.namespace)).await?;
    let missing = format!("there is no RolloutPlan {} in namespace {}", key.name, key.namespace);
    Err(match Vec::from_iter(others.iter().map(|it| it.metadata.name())).join(", ") {
        names if names.is_empty() => anyhow!(missing),
        names => anyhow!("{missing}, which has {names}"),
    })
}

fn approve(plan: &mut RolloutPlan, wave: &str, change: Option<&str>) -> anyhow::Result<String> {
    let names = Vec::from_iter(plan.spec.waves.iter().map(|it| it.name.as_str()));
    ensure!(names.contains(&wave), "the plan has no wave {wave}: its waves are {}", names.join(", "));
    let blockers =
        Vec::from_iter(plan.status.waves.iter().filter(|it| it.name == wave).flat_map(|it| &it.blockers));
    let awaited = Vec::from_iter(
        blockers.iter().filter(|it| APPROVABLE.contains(&it.reason.as_str())).map(|it| it.change.as_str()),
    );
    let change = match (change, &awaited[..]) {
        (Some(change), _) | (None, &[change]) => change.to_owned(),
        (None, []) => bail!(
            "wave {wave} is not waiting for an approval: to approve a change ahead of time, pass --change"
        ),
        (None, _) => bail!("wave {wave} is waiting for {}: choose one with --change", awaited.join(" and ")),
    };
    let approval = Approval { wave: wave.to_owned(), change };
    let done = format!("Approved {} for wave {wave}.", approval.change);
    if !plan.spec.approvals.contains(&approval) {
        // The list is bounded, and the oldest entries are for changes that are long over.
        const MAX_APPROVALS: usize = 256;
        let approvals = &mut plan.spec.approvals;
        approvals.drain(..(approvals.len() + 1).saturating_sub(MAX_APPROVALS));
        approvals.push(approval);
    }
    Ok(done)
}

fn resume(plan: &mut RolloutPlan) -> anyhow::Result<String> {
    let paused = if plan.spec.paused { " It is paused: remove spec.paused to go on." } else { "" };
    ensure!(plan.status.conditions.is_true(condition::HALTED), "the plan is not halted.{paused}");
    plan.spec.resume = Timestamp::now().to_string();
    Ok(format!("Resumed RolloutPlan {}. The failures so far are accepted.{paused}", plan.metadata.name()))
}
