//! Terminal handling and job control, tested with a real shell in a private tmux server.
//!
//! In the shell scripts, `$RUN` runs a command under `sentinel run`.

use crate::fixture::{SandboxFixture, for_each_user, run_successfully, wait_until_true};

/// The only pane of a tmux server, which is stopped when this is dropped.
struct TmuxPane<'a>(&'a SandboxFixture);

impl<'a> TmuxPane<'a> {
    fn open(fixture: &'a SandboxFixture, command: &str) -> Self {
        run_successfully(
            fixture
                .build_shell_command("SHELL=/bin/sh tmux -L test -f /dev/null new -d -x 200 -y 100 \"$0\"")
                .arg(command),
        );
        Self(fixture)
    }

    fn open_shell(fixture: &'a SandboxFixture) -> Self {
        let pane = Self::open(fixture, "exec env PS1='outer> ' bash --norc");
        pane.wait_for_text("outer>");
        pane
    }

    fn press_key(&self, key: &str) {
        run_successfully(self.0.build_shell_command("tmux -L test send-keys \"$0\"").arg(key));
    }

    fn type_line(&self, line: &str) {
        run_successfully(self.0.build_shell_command("tmux -L test send-keys -l \"$0\" \\; send-keys Enter").arg(line));
    }

    fn capture_screen(&self) -> String {
        self.0.run_unconfined("tmux -L test capture-pane -p")
    }

    #[track_caller]
    fn wait_for_text(&self, text: &str) {
        wait_until_true(text, || self.capture_screen().contains(text));
    }
}

impl Drop for TmuxPane<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.0.build_shell_command("tmux -L test capture-pane -p | grep .").status();
        }
        let _ = self.0.build_shell_command("tmux -L test kill-server").status();
    }
}

/// Writes `echo.py`, which echoes each input line with the number of interrupts received so far.
fn write_echo_script(fixture: &SandboxFixture) {
    let program = "import signal, sys
count = 0
def interrupted(*_):
    global count
    count += 1
signal.signal(signal.SIGINT, interrupted)
print('listening', flush=True)
for line in sys.stdin:
    print('got', line.strip(), 'after', count, flush=True)";
    std::fs::write(fixture.path("work/echo.py"), program).unwrap();
}

#[test]
fn ctrl_c_is_delivered_once_and_ctrl_z_suspends() {
    for_each_user(|fixture| {
        write_echo_script(fixture);
        let unconfined = fixture.format_launcher("--no-isolate");
        for (launcher, pipe) in [("$RUN", ""), ("$RUN", "| (trap '' INT; cat)"), (&unconfined, "")] {
            let pane = TmuxPane::open_shell(fixture);
            pane.type_line(&format!("{launcher} python3 echo.py {pipe}"));
            pane.wait_for_text("listening");
            pane.type_line("one");
            pane.wait_for_text("got one after 0");

            pane.press_key("C-c");
            pane.press_key("C-z");
            pane.wait_for_text("Stopped");
            pane.type_line("echo shell-$((1 + 1)); fg");
            pane.wait_for_text("shell-2");
            pane.type_line("two");
            pane.wait_for_text("got two after 1");

            pane.press_key("C-d");
            pane.type_line("echo status-$?");
            pane.wait_for_text("status-0");

            drop(pane);
            wait_until_true("tmux to end", || {
                fixture.run_unconfined("tmux -L test has 2>&1; true").contains("no server")
            });
        }
    });
}

#[test]
fn ctrl_c_terminates_the_script_that_runs_the_launcher() {
    for_each_user(|fixture| {
        let pane = TmuxPane::open_shell(fixture);
        pane.type_line("bash -c '$RUN sh -c \"sleep 0.3; echo nap-\\$((1)); exec sleep 60\"; echo went-$((1))'");
        pane.wait_for_text("nap-1");
        pane.press_key("C-c");
        pane.type_line("echo status-$?");
        pane.wait_for_text("status-130");
        assert!(!pane.capture_screen().contains("went-1"));
    });
}

#[test]
fn confined_shell_has_job_control_and_returns_the_terminal() {
    for_each_user(|fixture| {
        let pane =
            TmuxPane::open(fixture, "tty > name; PS1='inner> ' $RUN sh -i; read line; echo then-$line; read line");
        pane.wait_for_text("inner>");
        pane.type_line(
            "test $(tty) = $(cat name) && echo named-$((1)) > $(tty); sh -c 'echo nap-$((1)); exec sleep 60'",
        );
        pane.wait_for_text("named-1");
        pane.wait_for_text("nap-1");

        pane.press_key("C-z");
        pane.wait_for_text("Stopped");

        pane.type_line("kill -9 %1; fg; echo left-$((1)); exit");
        pane.wait_for_text("left-1");
        pane.type_line("more");
        pane.wait_for_text("then-more");
    });
}

#[test]
fn background_job_stops_on_terminal_read() {
    for_each_user(|fixture| {
        write_echo_script(fixture);
        let pane = TmuxPane::open_shell(fixture);
        pane.type_line("set -b; $RUN python3 echo.py &");
        pane.wait_for_text("Stopped");
        pane.type_line("fg");
        pane.type_line("one");
        pane.wait_for_text("got one after 0");
    });
}

#[test]
fn ctrl_z_is_ignored_without_a_job_control_shell() {
    for_each_user(|fixture| {
        write_echo_script(fixture);
        let pane = TmuxPane::open(fixture, "exec $RUN python3 echo.py");
        pane.wait_for_text("listening");
        pane.press_key("C-z");
        pane.type_line("one");
        pane.wait_for_text("got one after 0");
    });
}

#[test]
fn pager_in_the_same_pipeline_keeps_the_terminal() {
    for_each_user(|fixture| {
        let pane = TmuxPane::open_shell(fixture);
        pane.type_line(
            "$RUN sh -c 'echo up-$((1)); sleep 60' | sh -c 'head -1; read key < /dev/tty; echo key-$key; cat'",
        );
        pane.wait_for_text("up-1");
        pane.type_line("q");
        pane.wait_for_text("key-q");

        pane.press_key("C-c");
        pane.type_line("echo status-$?");
        pane.wait_for_text("status-130");
    });
}

#[test]
fn command_cannot_inject_terminal_input_or_open_another_terminal() {
    let program = "import errno, fcntl, sys, termios
for request in termios.TIOCSTI, termios.TIOCLINUX:
    try:
        fcntl.ioctl(0, request, b' ')
        print(sys.argv[1], 'typed', end=' ')
    except OSError as error:
        print(sys.argv[1], errno.errorcode[error.errno], end=' ')
print()";
    for_each_user(|fixture| {
        std::fs::write(fixture.path("work/type.py"), program).unwrap();
        let pane = TmuxPane::open_shell(fixture);

        pane.type_line("tty > name; $RUN python3 type.py inside; python3 type.py outside");
        pane.wait_for_text("inside EPERM inside EPERM");
        // The kernel itself may reject TIOCSTI with EIO. TIOCLINUX works only on consoles.
        pane.wait_for_text("outside ENOTTY");
        fixture.assert_denied("true < $(cat name)");
    });
}
