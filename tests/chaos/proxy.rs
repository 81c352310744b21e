//! Stands between a seed's managers and the API server, and carries the faults out.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use capstan_api::hooks::Hook;
use futures::stream::{self, BoxStream};
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::faults::{Fault, Weather};
use super::setup::{CLUSTERS, Setup};
use super::site::Site;
use crate::simulator;
use crate::support::extension::{self, Reply as ExtensionReply};
use crate::support::{Manager, Test};

const LONGEST_DELAY: Duration = Duration::from_secs(3);
/// Of a workload cluster, the extension or the webhooks.
const LONGEST_OUTAGE: Duration = Duration::from_secs(5);
const LONGEST_FREEZE: Duration = Duration::from_secs(8);

type Parts = BoxStream<'static, anyhow::Result<Frame<Bytes>>>;
type Reply = http::Response<StreamBody<Parts>>;

pub struct Proxy {
    pub managers: Vec<Mutex<Manager>>,
    pub weather: Mutex<Weather>,
    /// The restarts of the API server that the judge has caught up with. The manager is kept out until then, since a
    /// watch cannot resume across one, and the judge would miss what it did.
    pub restarts_seen: AtomicU32,
    /// How many freezes and outages have yet to end.
    lasting_faults: AtomicU32,
    extension: Weak<extension::Server>,
    is_closed: AtomicBool,
    closing: Arc<Notify>,
    site: Arc<Site>,
    namespace: String,
    /// Signs in as the manager.
    client: kube::Client,
}

impl Proxy {
    /// It listens for as long as the second value lives. The managers are not yet started.
    pub fn start(
        site: &Arc<Site>,
        test: &Test,
        setup: Setup,
        weather: Weather,
        extension: Weak<extension::Server>,
    ) -> (Arc<Self>, Vec<AbortOnDropHandle<()>>) {
        let connect = |name: &&str| {
            let listener = site.runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
            let mut manager = test.manager.replica(name);
            manager.connect_to(listener.local_addr().unwrap());
            (Mutex::new(manager), listener)
        };
        let names = if setup.has_two_managers { &["first", "second"][..] } else { &["first"] };
        let (managers, listeners): (Vec<_>, Vec<_>) = names.iter().map(connect).unzip();
        let proxy = Arc::new(Self {
            managers,
            lasting_faults: AtomicU32::new(0),
            extension,
            weather: Mutex::new(weather),
            restarts_seen: AtomicU32::new(u32::MAX),
            is_closed: AtomicBool::new(false),
            closing: Arc::default(),
            site: site.clone(),
            namespace: test.namespace.clone(),
            client: site.runtime.block_on(simulator::connect(&test.manager.kubeconfig)),
        });
        let listen = |(sender, listener)| {
            AbortOnDropHandle::new(site.runtime.spawn(proxy.clone().listen(listener, sender)))
        };
        (proxy.clone(), listeners.into_iter().enumerate().map(listen).collect())
    }

    /// Whether no fault is in force, and each manager is ready.
    pub fn can_managers_act(&self) -> bool {
        self.lasting_faults.load(Ordering::Relaxed) == 0
            && self.managers.iter().all(|manager| manager.lock().get("/readyz").is_some())
    }

    /// To the manager, this is an outage of the API server.
    pub fn close_for(&self, time: Duration) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.closing.notify_waiters();
        std::thread::sleep(time);
        self.is_closed.store(false, Ordering::Relaxed);
    }

    async fn listen(self: Arc<Self>, listener: TcpListener, sender: usize) {
        let mut connections = tokio::task::JoinSet::new();
        loop {
            let (this, (stream, _)) = (self.clone(), listener.accept().await.unwrap());
            connections.spawn(async move {
                stream.set_nodelay(true).unwrap();
                let service = hyper::service::service_fn(|request| this.clone().serve(request, sender));
                let server = hyper::server::conn::http1::Builder::new();
                tokio::select! {
                    _ = server.serve_connection(TokioIo::new(stream), service) => {}
                    () = this.closing.notified() => {}
                }
            });
        }
    }

    /// An error breaks the connection.
    async fn serve(
        self: Arc<Self>,
        request: http::Request<Incoming>,
        sender: usize,
    ) -> anyhow::Result<Reply> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes().to_vec();
        let is_witnessed = self.restarts_seen.load(Ordering::Relaxed) == self.site.restarts();
        ensure!(is_witnessed && !self.is_closed.load(Ordering::Relaxed));
        let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
        // Renewals would use up a storm's writes.
        let fault = if head.method == http::Method::GET || head.uri.path().contains("/leases") {
            self.weather.lock().at_read()
        } else {
            self.weather.lock().at_write()
        };
        match fault {
            Some(Fault::Refuse(code)) => return Ok(whole(code, failure(code).to_string().into())),
            Some(Fault::KillBeforeWrite) => return self.kill(sender).await,
            Some(Fault::CutOffWorkload) => self.cut_off_a_workload(),
            Some(Fault::Freeze) => self.freeze(sender),
            Some(Fault::FailExtension) => self.fail_extension(),
            Some(Fault::RestartWebhooks) => {
                self.in_background(LONGEST_OUTAGE, |this, time| this.site.restart_webhooks(time))
            }
            Some(Fault::RestartApiServer) => {
                let site = self.site.clone();
                tokio::task::spawn_blocking(move || site.restart_api_server());
            }
            _ => {}
        }

        head.headers.remove(http::header::HOST);
        let reply = self.client.send(http::Request::from_parts(head, body.into())).await?;
        let code = reply.status().as_u16();
        if is_watch && code == 200 {
            return Ok(streamed(code, self.disturb(reply.into_body())));
        }
        let body = reply.into_body().collect().await?.to_bytes();
        match fault {
            Some(Fault::KillAfterWrite) => self.kill(sender).await,
            Some(Fault::DropReply) => bail!("dropped"),
            Some(Fault::MisreportWrite) => Ok(whole(504, failure(504).to_string().into())),
            _ => Ok(whole(code, body)),
        }
    }

    /// And starts it again.
    async fn kill(self: Arc<Self>, sender: usize) -> anyhow::Result<Reply> {
        let restart = move || {
            let mut manager = self.managers[sender].lock();
            manager.kill();
            manager.spawn();
        };
        tokio::task::spawn_blocking(restart).await?;
        bail!("killed")
    }

    /// Runs a fault that lasts for a random share of `longest`.
    fn in_background(
        self: &Arc<Self>,
        longest: Duration,
        fault: impl FnOnce(&Self, Duration) + Send + 'static,
    ) {
        let (this, time) = (self.clone(), longest.mul_f64(self.weather.lock().share()));
        this.lasting_faults.fetch_add(1, Ordering::Relaxed);
        self.site.runtime.spawn_blocking(move || {
            fault(&this, time);
            this.lasting_faults.fetch_sub(1, Ordering::Relaxed);
        });
    }

    fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[(self.weather.lock().share() * choices.len() as f64) as usize].clone()
    }

    fn cut_off_a_workload(self: &Arc<Self>) {
        let Some(workload) = self.site.workload(&self.namespace, self.pick(&CLUSTERS)) else { return };
        self.in_background(LONGEST_OUTAGE, move |_, time| {
            workload.is_cut_off.send_replace(true);
            std::thread::sleep(time);
            workload.is_cut_off.send_replace(false);
        });
    }

    fn freeze(self: &Arc<Self>, sender: usize) {
        self.in_background(LONGEST_FREEZE, move |this, time| {
            this.managers[sender].lock().signal_if_running("STOP");
            std::thread::sleep(time);
            this.managers[sender].lock().signal_if_running("CONT");
        });
    }

    fn fail_extension(self: &Arc<Self>) {
        let all = Vec::from_iter(Hook::all());
        let (reply, hooks) = self.pick(&[
            (ExtensionReply::Raw(500, "injected".to_owned()), all.clone()),
            (ExtensionReply::failure("injected"), all.clone()),
            (ExtensionReply::Silence, all),
            (
                ExtensionReply::blocking(1, "injected"),
                vec![Hook::BeforeClusterCreate, Hook::UpdateMachine, Hook::BeforeClusterDelete],
            ),
        ]);
        self.in_background(LONGEST_OUTAGE, move |this, time| {
            let Some(extension) = this.extension.upgrade() else { return };
            hooks.iter().for_each(|hook| extension.set(&hook.to_string(), reply.clone()));
            std::thread::sleep(time);
            hooks.iter().for_each(|hook| extension.reset(&hook.to_string()));
        });
    }

    /// Delayed events keep their order, as on a slow connection.
    fn disturb(self: Arc<Self>, events: kube::client::Body) -> Parts {
        let lines = events.into_data_stream().map_err(std::io::Error::other).into_async_read().lines();
        let next = async |(this, lines): (Arc<Self>, Option<BoxStream<'static, std::io::Result<String>>>)| {
            let mut lines = lines?;
            let line = lines.next().await?.context("the watch broke");
            let (fault, share) = {
                let mut weather = this.weather.lock();
                (weather.at_event(), weather.share())
            };
            if fault == Some(Fault::ExpireWatch) {
                return Some((
                    Ok(json!({"type": "ERROR", "object": failure(410)}).to_string()),
                    (this, None),
                ));
            }
            if fault == Some(Fault::DelayWatch) {
                tokio::time::sleep_until(Instant::now() + LONGEST_DELAY.mul_f64(share * share)).await;
            }
            Some((line, (this, Some(lines))))
        };
        stream::unfold((self, Some(lines.boxed())), next)
            .map_ok(|line| Frame::data((line + "\n").into()))
            .boxed()
    }
}

fn failure(code: u16) -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "message": format!("injected {code}")})
}

fn whole(code: u16, body: Bytes) -> Reply {
    streamed(code, stream::iter([Ok(Frame::data(body))]).boxed())
}

fn streamed(code: u16, parts: Parts) -> Reply {
    let reply = http::Response::builder().status(code).header("content-type", "application/json");
    reply.body(StreamBody::new(parts)).unwrap()
}
