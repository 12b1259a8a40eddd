//! Runs a test in a network namespace whose only interface is loopback.

use std::{env, thread};

use super::environment::InteropEnvironment;
use crate::support::binary::CommandOutput;

const ISOLATED_VARIABLE: &str = "INTEROP_NETWORK_IS_ISOLATED";
const ENABLE_LOOPBACK_AND_RUN: &str = r#"PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@""#;

/// Runs the calling test again in a child process with its own network namespace, and awaits `test_body` there.
pub(crate) fn run_with_loopback_only(test_body: impl Future<Output = ()>) {
    if env::var_os(ISOLATED_VARIABLE).is_some() {
        return tokio::runtime::Runtime::new().unwrap().block_on(test_body);
    }
    let test_thread = thread::current();
    let test_name = test_thread.name().expect("the test harness names each thread after its test");
    let environment = InteropEnvironment::new();
    let mut command =
        environment.build_command(&["unshare", "--map-root-user", "--net", "sh", "-c", ENABLE_LOOPBACK_AND_RUN, "sh"]);
    command.arg(env::current_exe().unwrap()).args(["--exact", test_name, "--nocapture"]).env(ISOLATED_VARIABLE, "1");
    let stdout = CommandOutput::capture(&mut command).assert_exit_code(0).stdout;
    assert!(stdout.contains(" 1 passed;"), "the child process did not run {test_name}: {stdout}");
}
