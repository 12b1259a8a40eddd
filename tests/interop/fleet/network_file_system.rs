//! A SQLite ledger on a real network file system: sshfs, connected by a pipe to a local SFTP server.

use crate::{harness::environment::InteropEnvironment, support::binary::CommandOutput};

/// Mounts `./export` on `./remote`, and runs its first argument as a script.
const MOUNT_AND_RUN: &str = r#"
    mkdir -p export remote
    printf '#!/bin/sh\nexec /usr/lib/openssh/sftp-server\n' >sftp && chmod +x sftp
    sshfs -o "ssh_command=$PWD/sftp" "localhost:$PWD/export" remote
    eval "$1"
"#;

/// Runs `script` in new namespaces with sshfs mounted. The mount and its processes end with the namespaces.
fn run_with_mount(environment: &InteropEnvironment, script: &str) -> CommandOutput {
    let unshare = ["timeout", "120", "unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"];
    CommandOutput::capture(environment.build_command(&unshare).args(["sh", "-ec", MOUNT_AND_RUN, "sh", script]))
}

#[test]
fn ledger_on_a_network_file_system_is_rejected_needs_root() {
    let environment = InteropEnvironment::for_root();
    environment.run(&["sentinel", "--home", "export/existing", "init"]);
    for (script, exit_code) in [
        ("sentinel --home remote/new init", 1),
        ("sentinel --home remote/existing spend", 1),
        ("mkdir linked && ln -s ../remote/existing/ledger.db linked && sentinel --home linked spend", 1),
        // As with any unavailable ledger, payments stop and the command still runs.
        ("sentinel --home remote/existing run --no-isolate -- true", 0),
    ] {
        let stderr = run_with_mount(&environment, script).assert_exit_code(exit_code).stderr;
        assert!(stderr.contains("on a network file system (fuse.sshfs)"), "{script}: {stderr}");
    }
    assert!(!environment.path().join("export/new/ledger.db").exists());
}

#[test]
fn backup_on_a_network_file_system_is_written_and_restored_needs_root() {
    let environment = InteropEnvironment::for_root();
    environment.run(&["sentinel", "--home", "original", "pause"]);
    let script = "sentinel --home original ledger backup remote/backup.db
                  sentinel --home restored ledger restore remote/backup.db";
    run_with_mount(&environment, script).assert_exit_code(0);
    assert_eq!(environment.run(&["sentinel", "--home", "restored", "--json", "spend"]).parse_json()["paused"], true);
}
