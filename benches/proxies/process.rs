//! Manages a proxy's process tree: CPU affinity, CPU time and memory accounting, and termination.

use std::{
    fs,
    process::{Child, Command, ExitStatus},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::{
    process::{Pid, Signal, kill_process},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

/// The unit of the times in `/proc/PID/stat`.
const CLOCK_TICK: Duration = Duration::from_millis(10);
/// How long a process has to exit after `SIGTERM`.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

// Field numbers in `/proc/PID/stat`, from proc(5). The state is the first field after the name.
const STAT_STATE: usize = 3;
const STAT_PARENT_PID: usize = 4;
const STAT_CHILD_USER_TIME: usize = 16;
const STAT_CHILD_SYSTEM_TIME: usize = 17;

/// Returns the cores that the current thread may run on.
pub(crate) fn get_affinity() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect())
}

/// Restricts the current thread, and the processes that it starts, to `cores`.
pub(crate) fn set_affinity(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    for core in cores {
        set.set(*core);
    }
    Ok(sched_setaffinity(None, &set)?)
}

/// Calls `start` with the affinity set to `cores`, so that the processes that it starts inherit that affinity.
pub(crate) fn run_with_affinity<T>(cores: &[usize], start: impl FnOnce() -> T) -> Result<T> {
    let original_cores = get_affinity()?;
    set_affinity(cores)?;
    let result = start();
    set_affinity(&original_cores)?;
    Ok(result)
}

/// A child process. Dropping it stops the process and its descendants.
pub(crate) struct Process {
    child: Child,
    pub start_time: Instant,
}

impl Process {
    /// Spawns `command`, restricted to `cores`.
    pub(crate) fn start(command: &mut Command, cores: &[usize]) -> Result<Self> {
        let process = run_with_affinity(cores, || {
            let start_time = Instant::now();
            command.spawn().map(|child| Self { child, start_time })
        })?;
        process.with_context(|| format!("cannot start {}", command.get_program().display()))
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    pub(crate) fn wait(&mut self) -> Result<ExitStatus> {
        Ok(self.child.wait()?)
    }

    /// Returns the CPU time of the process tree, including threads and children that have exited.
    pub(crate) fn read_cpu_time(&self) -> Duration {
        let read_children_time = |pid| {
            let user_ticks = parse_stat_field(pid, STAT_CHILD_USER_TIME)?;
            let system_ticks = parse_stat_field(pid, STAT_CHILD_SYSTEM_TIME)?;
            Some(CLOCK_TICK * (user_ticks + system_ticks))
        };
        self.list_tree_pids().into_iter().flat_map(|pid| [read_cpu_clock(pid), read_children_time(pid)]).flatten().sum()
    }

    /// Returns the sum of the `/proc/PID/status` field `name`, such as `VmRSS`, over the process tree.
    pub(crate) fn read_memory_kib(&self, name: &str) -> f64 {
        let read_kib = |pid| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            status.lines().find(|line| line.starts_with(name))?.split_whitespace().nth(1)?.parse::<f64>().ok()
        };
        self.list_tree_pids().into_iter().filter_map(read_kib).sum()
    }

    /// Sends `SIGTERM` to the process tree, then `SIGKILL` once the root has exited or [`SHUTDOWN_TIMEOUT`] has
    /// elapsed.
    pub(crate) fn stop(&mut self) {
        if self.has_exited() {
            return;
        }
        let tree = self.list_tree_pids();
        let signal_time = Instant::now();
        send_signal(&tree, Signal::TERM);
        // Poll without reaping, so that the PID of the root cannot be reused before the final signal.
        while read_stat_field(self.id(), STAT_STATE).is_some_and(|state| state != "Z")
            && signal_time.elapsed() < SHUTDOWN_TIMEOUT
        {
            sleep(Duration::from_millis(2));
        }
        send_signal(&self.list_tree_pids(), Signal::KILL);
        let _ = self.child.wait();
    }

    /// Returns the PIDs of the process and all its descendants.
    fn list_tree_pids(&self) -> Vec<u32> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let parents: Vec<(u32, u32)> =
            pids.filter_map(|pid| Some((pid, parse_stat_field(pid, STAT_PARENT_PID)?))).collect();
        let mut tree = vec![self.id()];
        let mut next_index = 0;
        while let Some(&ancestor_pid) = tree.get(next_index) {
            tree.extend(parents.iter().filter(|(_, parent)| *parent == ancestor_pid).map(|(pid, _)| pid));
            next_index += 1;
        }
        tree
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Sends `signal` to each of `pids`, ignoring processes that have already exited.
fn send_signal(pids: &[u32], signal: Signal) {
    for pid in pids.iter().filter_map(|pid| Pid::from_raw(*pid as i32)) {
        let _ = kill_process(pid, signal);
    }
}

/// Returns the field of `/proc/PID/stat` with the number `field`, which must come after the name.
fn read_stat_field(pid: u32, field: usize) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(')')?.1.split_whitespace().nth(field - STAT_STATE).map(str::to_owned)
}

fn parse_stat_field(pid: u32, field: usize) -> Option<u32> {
    read_stat_field(pid, field)?.parse().ok()
}

/// Returns the CPU time of the process `pid` in full resolution. `/proc` reports it only in clock ticks, or only for
/// live threads.
#[allow(unsafe_code)]
fn read_cpu_clock(pid: u32) -> Option<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call writes only to the local variable that it is given.
    let is_read =
        unsafe { libc::clock_getcpuclockid(pid as i32, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0 };
    is_read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
