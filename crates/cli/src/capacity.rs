//! Taking on no more tasks than the process has memory and open files for.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use retinue_runner::Runner;
use rustix::process::{Resource, getrlimit};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::args::Engine;

const PERIOD: Duration = Duration::from_millis(500);
const WARNING_PERIOD: Duration = Duration::from_mins(1);

/// The part of each limit, in percent, that is used before claims stop. Tasks that are held
/// already grow into the rest.
const USABLE: u64 = 80;

/// A new task is taken to need this much, until it has run for so many periods and shows in the
/// readings. That is a few copies of a conversation that fills a large context window.
const NEW_TASK_BYTES: u64 = 2 << 20;
const NEW_FOR_PERIODS: usize = 10;

/// So that work goes on when what fills the process is not its tasks.
const FEWEST_SLOTS: u64 = 4;

/// The limits of this process.
pub struct Capacity {
    wanted_slots: u32,
    /// What each runner has while nothing is short.
    most_slots: u64,
    max_files: u64,
    max_memory: Option<u64>,
    /// `None` where the system does not say what a process uses.
    system: Option<System>,
}

#[derive(Clone, Copy)]
struct Reading {
    files: u64,
    memory: u64,
    memory_limit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shortage {
    Files,
    Memory,
}

impl Capacity {
    pub fn new(engine: &Engine) -> Self {
        let max_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX >> 8);
        // A task mostly has one connection, and a process at most two runners.
        let most_slots = u64::from(engine.slots).min(max_files * 3 / 8).max(1);
        let max_memory = engine.max_memory_mib.map(|mib| mib << 20);
        Self {
            wanted_slots: engine.slots,
            most_slots,
            max_files,
            max_memory,
            system: System::new().ok(),
        }
    }

    /// What a runner starts with.
    pub fn first_slots(&mut self) -> u32 {
        match self.read() {
            Some(reading) => self.slots(reading, &VecDeque::from([0]), 2).0,
            None => self.most_slots as u32,
        }
    }

    /// Keeps the runners' slots within the limits, on a thread of its own since it reads files.
    pub fn watch(mut self, runners: Vec<Runner>) {
        std::thread::spawn(move || {
            let mut warned_at: Option<Instant> = None;
            let mut loads = vec![VecDeque::from([0]); runners.len()];
            loop {
                std::thread::sleep(PERIOD);
                let Some(reading) = self.read() else { continue };
                for (runner, load) in runners.iter().zip(&mut loads) {
                    let busy = runner.busy();
                    load.push_front(busy);
                    load.truncate(NEW_FOR_PERIODS);
                    let was_full = busy >= runner.slots();
                    let (slots, shortage) = self.slots(reading, load, runners.len() as u64);
                    runner.resize(slots);
                    let is_held_back = was_full && slots <= busy && slots < self.wanted_slots;
                    if is_held_back && warned_at.is_none_or(|at| at.elapsed() > WARNING_PERIOD) {
                        warned_at = Some(Instant::now());
                        self.warn(shortage, busy, reading);
                    }
                }
            }
        });
    }

    /// The slots for one of so many `runners`, and what runs out first. `load` is how many tasks it
    /// has had in the last periods, the latest first.
    fn slots(&self, reading: Reading, load: &VecDeque<u32>, runners: u64) -> (u32, Shortage) {
        let busy = u64::from(load[0]);
        let settled = load.iter().copied().min().map_or(0, u64::from);
        let free_files = (self.max_files / 100 * USABLE).saturating_sub(reading.files);
        let free_memory = (reading.memory_limit / 100 * USABLE).saturating_sub(reading.memory);
        let by_files = (busy + free_files / runners).min(self.most_slots);
        let by_memory = settled + free_memory / NEW_TASK_BYTES / runners;
        let shortage = if by_files <= by_memory {
            Shortage::Files
        } else {
            Shortage::Memory
        };
        (
            by_files
                .min(by_memory)
                .max(FEWEST_SLOTS)
                .min(self.most_slots) as u32,
            shortage,
        )
    }

    fn read(&mut self) -> Option<Reading> {
        let system = self.system.as_mut()?;
        let own = Pid::from_u32(std::process::id());
        let memory_only = ProcessRefreshKind::nothing().without_tasks().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory_only);
        if system.total_memory() == 0 {
            system.refresh_memory();
        }
        let process = system.process(own)?;
        let files = process.open_files().unwrap_or(0) as u64;
        let machine = system.total_memory();
        // A container's limit also covers the commands and MCP servers in it.
        let container = process
            .cgroup_limits()
            .filter(|limits| limits.total_memory < machine);
        Some(match (self.max_memory, container) {
            (None, Some(limits)) => Reading {
                files,
                memory: limits.rss,
                memory_limit: limits.total_memory,
            },
            (given, _) => Reading {
                files,
                memory: process.memory(),
                memory_limit: given.unwrap_or(machine),
            },
        })
    }

    fn warn(&self, shortage: Shortage, tasks: u32, reading: Reading) {
        match shortage {
            Shortage::Files => tracing::warn!(
                "taking no more than {tasks} tasks, since only {} files may be open; raise that \
                 limit (ulimit -n), or add processes",
                self.max_files
            ),
            Shortage::Memory => tracing::warn!(
                "taking no more than {tasks} tasks, since {} of {} MiB of memory are in use and \
                 new tasks grow; raise that limit, or add processes",
                reading.memory >> 20,
                reading.memory_limit >> 20
            ),
        }
    }
}
