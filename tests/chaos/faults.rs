//! What goes wrong, and in which order.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use tokio::time::sleep;

use super::{
    cluster::{Cluster, LEASE, Member, Storage},
    outside::Outside,
};
use crate::support::{Condition, until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Kill,
    Freeze,
    Terminate,
    CutOff,
    LoseReplies,
    RollingRestart,
    RestartDatabase,
    KillDatabase,
    SilenceConnections,
    FillDisk,
    ProviderOutage,
    RateLimit,
    RestartToolServer,
}

pub struct Fault {
    pub kind: Kind,
    member: usize,
    outage: Duration,
    /// How long a process or the database stays down, and which way a cut ends.
    chance: fastrand::Rng,
}

/// Deals faults from a shuffled deck, so that even a short run has every kind.
pub struct Schedule {
    deck: Vec<(Kind, usize)>,
    rest: Vec<(Kind, usize)>,
    outages: u32,
    chance: fastrand::Rng,
}

impl Schedule {
    pub fn new(cluster: &Cluster, seed: u64) -> Self {
        use Kind::*;
        let mut chance = fastrand::Rng::with_seed(seed);
        let mut deck: Vec<_> = match cluster.storage {
            Storage::Sqlite(_) => [
                Kill,
                Kill,
                Kill,
                Freeze,
                Terminate,
                FillDisk,
                FillDisk,
                RollingRestart,
            ]
            .map(|kind| (kind, 0))
            .into(),
            Storage::Postgres(..) => {
                let mut deck: Vec<_> = [RollingRestart, RestartDatabase, KillDatabase]
                    .map(|kind| (kind, 0))
                    .into();
                let firsts = (0..cluster.members.len())
                    .filter(|at| cluster.members[*at].name.ends_with('0'));
                deck.extend(firsts.flat_map(|first| {
                    [Kill, Freeze, Terminate, CutOff, LoseReplies].map(|kind| (kind, first))
                }));
                let worker = cluster
                    .members
                    .iter()
                    .position(|member| member.role == "worker")
                    .unwrap();
                deck.extend(
                    [Kill, Kill, Freeze, CutOff, CutOff, LoseReplies].map(|kind| (kind, worker)),
                );
                deck.extend([(LoseReplies, 0), (LoseReplies, 0), (SilenceConnections, 0)]);
                deck
            }
        };
        deck.extend([ProviderOutage, RateLimit, RestartToolServer].map(|kind| (kind, 0)));
        Self {
            deck,
            rest: Vec::new(),
            outages: 0,
            chance: chance.fork(),
        }
    }

    pub fn next(&mut self) -> Fault {
        if self.rest.is_empty() {
            self.rest = self.deck.clone();
            self.chance.shuffle(&mut self.rest);
        }
        let (kind, member) = self.rest.pop().unwrap();
        self.outages += u32::from(kind == Kind::ProviderOutage);
        let outage = if self.outages <= 2 {
            super::longest_outage()
        } else {
            super::USUAL_OUTAGE
        };
        Fault {
            kind,
            member,
            outage,
            chance: self.chance.fork(),
        }
    }
}

impl Fault {
    pub async fn inflict(mut self, cluster: &Cluster, outside: &Outside) {
        let replicas: Vec<_> = cluster
            .members
            .iter()
            .filter(|other| other.role == cluster.members[self.member].role)
            .collect();
        let member = self.chance.choice(replicas).unwrap();
        let pause = Duration::from_millis(self.chance.u64(..1500));
        let past_the_lease = LEASE + Duration::from_secs(1);
        let dealt = Instant::now();
        match (self.kind, &cluster.storage) {
            (Kind::Kill, _) => restart(cluster, member, Signal::KILL, pause).await,
            (Kind::Terminate, _) => restart(cluster, member, Signal::TERM, pause).await,
            (Kind::RollingRestart, _) => {
                cluster.change_config();
                for member in &cluster.members {
                    restart(cluster, member, Signal::TERM, Duration::ZERO).await;
                }
            }
            (Kind::Freeze, _) => {
                let server = member.server.lock().await;
                server.iter().for_each(|server| server.signal(Signal::STOP));
                let from = Instant::now();
                sleep(past_the_lease + pause).await;
                cluster
                    .records
                    .read()
                    .freezes
                    .push((member.name.clone(), from..Instant::now()));
                server.iter().for_each(|server| server.signal(Signal::CONT));
            }
            (Kind::CutOff, _) => {
                let _alone = member.server.lock().await;
                member.line.set(Condition::Cut);
                sleep(past_the_lease + pause).await;
                if self.chance.bool() {
                    member.line.set(Condition::Open)
                } else {
                    member.line.reset()
                }
            }
            (Kind::LoseReplies, _) => {
                let _alone = member.server.lock().await;
                for _ in 0..3 {
                    member.line.set(Condition::Deaf);
                    sleep(Duration::from_millis(150)).await;
                    member.line.reset();
                    sleep(Duration::from_millis(300)).await;
                }
            }
            (Kind::SilenceConnections, _) => {
                let _alone = member.server.lock().await;
                member.line.fail_over();
                sleep(Duration::from_secs(10)).await;
                // Or the database would run out of connections.
                member.line.reset();
            }
            (Kind::ProviderOutage, _) => outside.provider.be_down(self.outage).await,
            (Kind::RateLimit, _) => outside.provider.limit_rate(past_the_lease + pause).await,
            (Kind::RestartToolServer, _) => {
                outside.tool_server.restart(past_the_lease + pause).await
            }
            (Kind::RestartDatabase | Kind::KillDatabase, Storage::Postgres(postgres, address)) => {
                let postgres = postgres.lock().await;
                // SIGINT is PostgreSQL's fast shutdown.
                postgres
                    .stop(if self.kind == Kind::KillDatabase {
                        "KILL"
                    } else {
                        "INT"
                    })
                    .await;
                address.lock().unwrap().clear();
                sleep(pause).await;
                let moved_to = postgres.start_again().await;
                *address.lock().unwrap() = moved_to;
            }
            (Kind::FillDisk, Storage::Sqlite(disk)) => {
                let server = member.server.lock().await;
                let complaints = || {
                    server
                        .as_ref()
                        .unwrap()
                        .log()
                        .matches("disk is full")
                        .count()
                };
                let before = complaints();
                disk.fill().await;
                until("the full disk to be noticed", async || {
                    (complaints() > before).then_some(())
                })
                .await;
                sleep(2 * pause).await;
                disk.free();
            }
            _ => unreachable!("{:?} is not dealt for this database", self.kind),
        }
        cluster.records.read().faults.push((
            format!("{:?} {}", self.kind, member.name),
            dealt..Instant::now(),
        ));
    }
}

async fn restart(cluster: &Cluster, member: &Member, signal: Signal, downtime: Duration) {
    let mut place = member.server.lock().await;
    let mut server = place.take().unwrap();
    server.signal(signal);
    assert!(
        server.exits_cleanly().await || signal == Signal::KILL,
        "{} did not leave cleanly",
        member.name
    );
    drop(server);
    sleep(downtime).await;
    *place = Some(cluster.launch(member).await);
}
