//! Runs a command with a timeout and an output limit, and leaves none of its processes running, however sentinel exits.

mod subreaper;

use std::{
    ffi::OsString,
    io::{self, Read},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, ChildStdin, Command, ExitStatus, Stdio},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use sentinel_util::sync::lock;
use serde::{Deserialize, Serialize};

pub use self::subreaper::run_subreaper_if_requested;

/// The limit on standard output and standard error combined. A command that prints more is killed.
pub const MAX_OUTPUT_BYTES: usize = 16 << 20;
/// How long to wait for more output after the command has exited or been killed. An unrelated process may have
/// received one of its pipes and may keep it open.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const READ_BUFFER_BYTES: usize = 64 * 1024;

/// The event senders of the running jobs, for [`interrupt_running_jobs`].
static RUNNING_JOBS: Mutex<Vec<Weak<Sender<ProcessEvent>>>> = Mutex::new(Vec::new());

/// A command to run to completion.
pub struct ProcessJob<'a> {
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// The directory in which the command runs.
    pub working_directory: &'a Path,
    /// The time after which the command is killed.
    pub timeout: Duration,
    /// Variables to add to the inherited environment.
    pub env_vars: Vec<(String, OsString)>,
    /// The file to connect to standard input. Standard input is empty if this is `None`.
    pub stdin_path: Option<&'a Path>,
}

/// The reason that sentinel killed a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TerminationReason {
    /// The command exceeded [`ProcessJob::timeout`].
    TimedOut,
    /// The command exceeded [`MAX_OUTPUT_BYTES`].
    #[serde(rename = "too_much_output")]
    OutputLimitExceeded,
}

/// The result of a [`ProcessJob`].
pub struct ProcessOutput {
    /// The exit code, 128 plus the signal number if a signal terminated the command, or -1 if sentinel killed it.
    pub exit_code: i32,
    /// Why sentinel killed the command, if it did.
    pub termination_reason: Option<TerminationReason>,
    /// How long the command ran.
    pub duration: Duration,
    /// Standard output, with invalid UTF-8 replaced.
    pub stdout: String,
    /// Standard error, with invalid UTF-8 replaced.
    pub stderr: String,
}

enum ProcessEvent {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    OutputLimitExceeded,
    Interrupted,
    Exited(io::Result<ExitStatus>),
}

impl<'a> ProcessJob<'a> {
    /// Creates a job with the inherited environment and empty standard input.
    pub fn new(argv: Vec<OsString>, working_directory: &'a Path, timeout: Duration) -> Self {
        Self { argv, working_directory, timeout, env_vars: Vec::new(), stdin_path: None }
    }

    /// Runs the command, and blocks until it has exited or been killed.
    pub fn run(self) -> io::Result<ProcessOutput> {
        let start_time = Instant::now();
        let mut subreaper = build_subreaper_command(self.stdin_path.unwrap_or(Path::new("/dev/null")), self.argv)?
            .envs(self.env_vars)
            .current_dir(self.working_directory)
            .spawn()?;
        // The subreaper kills the command when this pipe closes, which also happens if sentinel exits.
        let liveness_pipe = subreaper.stdin.take();
        let events = watch_process(subreaper);
        collect_output(&events, liveness_pipe, start_time, self.timeout)
    }
}

/// Kills every running job. Each then fails with [`io::ErrorKind::Interrupted`].
pub fn interrupt_running_jobs() {
    for sender in lock(&RUNNING_JOBS).iter().filter_map(Weak::upgrade) {
        let _ = sender.send(ProcessEvent::Interrupted);
    }
}

/// Returns the arguments that run `command` in bash with `pipefail` set.
///
/// `-p` prevents functions and startup files named in the environment from changing the meaning of `command`.
pub fn build_shell_argv(command: &str) -> Vec<OsString> {
    ["bash", "-p", "-o", "pipefail", "-c", "--", command].map(OsString::from).into()
}

/// Returns a command that runs `argv` under a subreaper, with the file `stdin_path` as its standard input.
///
/// Closing the spawned child's `stdin` kills the command and all of its descendants.
pub fn build_subreaper_command(stdin_path: &Path, argv: Vec<OsString>) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(subreaper::SUBREAPER_FLAG).arg(stdin_path).args(argv);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // In its own process group, the subreaper survives Ctrl-C and can still kill the descendants.
    command.process_group(0);
    Ok(command)
}

/// Starts the threads that report the output and the exit of `subreaper`, and registers it in [`RUNNING_JOBS`].
fn watch_process(mut subreaper: Child) -> Receiver<ProcessEvent> {
    let (sender, receiver) = mpsc::channel();
    let total_bytes = Arc::new(AtomicUsize::new(0));
    let stdout = subreaper.stdout.take().expect("stdout is piped");
    let stderr = subreaper.stderr.take().expect("stderr is piped");
    spawn_pipe_reader(stdout, ProcessEvent::Stdout, sender.clone(), total_bytes.clone());
    spawn_pipe_reader(stderr, ProcessEvent::Stderr, sender.clone(), total_bytes);

    let sender = Arc::new(sender);
    let mut running_jobs = lock(&RUNNING_JOBS);
    running_jobs.retain(|job| job.strong_count() > 0);
    running_jobs.push(Arc::downgrade(&sender));
    thread::spawn(move || sender.send(ProcessEvent::Exited(subreaper.wait())));
    receiver
}

/// Starts a thread that sends each chunk of `pipe` as an event, until `total_bytes` exceeds [`MAX_OUTPUT_BYTES`].
fn spawn_pipe_reader(
    mut pipe: impl Read + Send + 'static,
    to_event: fn(Vec<u8>) -> ProcessEvent,
    sender: Sender<ProcessEvent>,
    total_bytes: Arc<AtomicUsize>,
) {
    thread::spawn(move || {
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        while let Ok(length @ 1..) = pipe.read(&mut buffer) {
            if total_bytes.fetch_add(length, Relaxed) + length > MAX_OUTPUT_BYTES {
                let _ = sender.send(ProcessEvent::OutputLimitExceeded);
                return;
            }
            let _ = sender.send(to_event(buffer[..length].to_vec()));
        }
    });
}

/// Receives `events` until the command has exited and its output has ended. Dropping `liveness_pipe` kills the command.
fn collect_output(
    events: &Receiver<ProcessEvent>,
    mut liveness_pipe: Option<ChildStdin>,
    start_time: Instant,
    timeout: Duration,
) -> io::Result<ProcessOutput> {
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let mut termination_reason = None;
    let mut exit_status = None;
    let mut duration = None;
    loop {
        let is_running = exit_status.is_none() && liveness_pipe.is_some();
        let event_timeout =
            if is_running { timeout.saturating_sub(start_time.elapsed()) } else { OUTPUT_DRAIN_TIMEOUT };
        match events.recv_timeout(event_timeout) {
            Ok(ProcessEvent::Stdout(chunk)) => stdout.extend(chunk),
            Ok(ProcessEvent::Stderr(chunk)) => stderr.extend(chunk),
            Ok(ProcessEvent::Exited(status)) => {
                exit_status = Some(status?);
                duration = Some(start_time.elapsed());
            }
            Ok(ProcessEvent::OutputLimitExceeded) => {
                termination_reason.get_or_insert(TerminationReason::OutputLimitExceeded);
                liveness_pipe = None;
            }
            Ok(ProcessEvent::Interrupted) => return Err(io::ErrorKind::Interrupted.into()),
            Err(_) if is_running => {
                termination_reason = Some(TerminationReason::TimedOut);
                liveness_pipe = None;
            }
            Err(_) => break,
        }
    }

    let exit_code = if termination_reason.is_some() { None } else { exit_status.and_then(|status| status.code()) };
    Ok(ProcessOutput {
        exit_code: exit_code.unwrap_or(-1),
        termination_reason,
        duration: duration.unwrap_or_else(|| start_time.elapsed()),
        stdout: String::from_utf8_lossy_owned(stdout),
        stderr: String::from_utf8_lossy_owned(stderr),
    })
}
