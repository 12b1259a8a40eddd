//! Network and socket isolation: loopback, name resolution, Unix sockets and blocked system calls.
//!
//! In the shell scripts, `$S` is the fixture's root directory, and `$RUN` runs a command under `sentinel run`.

use std::net::TcpListener;

use crate::fixture::{ChildGuard, SandboxFixture, for_each_user, run_successfully, wait_until_true};

/// Returns a shell command that connects to the Unix socket at `path`. A leading `@` selects an abstract socket.
fn format_connect_command(path: &str) -> String {
    format!(
        "python3 -c 'import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1].replace(\"@\", \"\\0\"))' {path}"
    )
}

/// Starts an unconfined process that listens at `path` and then runs the Python `statement`.
fn start_unix_listener(fixture: &SandboxFixture, path: &str, statement: &str) -> ChildGuard {
    let program = format!(
        "import os, signal, socket, sys; path = sys.argv[1].replace(\"@\", \"\\0\"); s = socket.socket(socket.AF_UNIX)
s.bind(path); s.listen(); {statement}; open(\"listening\", \"w\"); signal.pause()"
    );
    let server = fixture.start_server(&format!("exec python3 -c '{program}' {path}"), "work/listening");
    fixture.run_unconfined("rm listening");
    server
}

#[test]
fn host_loopback_is_unreachable_and_no_route_exists() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    for_each_user(|fixture| {
        fixture
            .assert_denied(&format!("python3 -c 'import socket; socket.create_connection((\"127.0.0.1\", {port}))'"));
        assert_eq!(fixture.run_confined("ip -o link show up | cut -d: -f2; ip route; ip -6 route show default"), " lo");
        fixture.run_confined("! ip link add spare type veth");
    });
}

#[test]
fn names_resolve_to_the_intercept_address() {
    for_each_user(|fixture| {
        let script = "for name in seller.test short localhost app.localhost; do getent ahostsv4 $name | head -1 | cut -d' ' -f1; done
            python3 -c 'import socket; print(*{a[4][0] for a in socket.getaddrinfo(\"seller.test\", 443)})'
            node -e 'dns.resolve4(\"a.test\", (_, a) => dns.resolve6(\"a.test\", e => console.log(a[0], e.code)))'";
        let expected = "127.84.2.2\n127.84.2.2\n127.0.0.1\n127.0.0.1\n127.84.2.2\n127.84.2.2 ENODATA";
        assert_eq!(fixture.run_confined(script), expected);
    });
}

#[test]
fn host_resolver_files_are_overridden() {
    for_each_user(|fixture| {
        let script = r#"mkdir etc; cp /etc/passwd etc; echo '192.0.2.1 far.test' > etc/hosts
            echo 'hosts: files resolve [!UNAVAIL=return]' > etc/nsswitch.conf; ln -s $S/runtime/stub.conf etc/resolv.conf
            unshare -Urm sh -c 'mount --bind etc /etc; getent hosts far.test
                $RUN sh -c "getent ahostsv4 far.test | head -1; head -1 /etc/resolv.conf"' | cut -d' ' -f1"#;
        // An empty network namespace keeps the unconfined lookup from leaving the machine.
        assert_eq!(fixture.run_unconfined(&script.replace("-Urm", "-Urmn")), "192.0.2.1\n127.84.2.2\nnameserver");
    });
}

#[test]
fn servers_started_in_the_sandbox_are_reachable() {
    let script = "python3 -c '
import os, socket
for address, name in [((\"0.0.0.0\", 8402), \"localhost\"), ((\"127.0.0.1\", 3000), socket.gethostname())]:
    server = socket.create_server(address)
    socket.create_connection((\"localhost\", address[1]))
    socket.gethostbyname(name)
server = socket.socket(socket.AF_UNIX)
server.bind(os.environ[\"XDG_RUNTIME_DIR\"] + \"/own\"); server.listen()
socket.socket(socket.AF_UNIX).connect(server.getsockname())' && SHELL=/bin/sh tmux -L own new -d 'sleep 60' && tmux -L own has";
    for_each_user(|fixture| drop(fixture.run_confined(script)));
}

#[test]
fn host_path_and_abstract_sockets_are_unreachable() {
    for_each_user(|fixture| {
        for path in ["$S/runtime/bus", "$S/work/engine.sock", "@$S/abstract"] {
            let _server = start_unix_listener(fixture, path, "pass");
            fixture.assert_denied(&format_connect_command(path));
        }

        let _server = start_unix_listener(fixture, "$S/work/control.Ab3", "os.rename(path, \"control\")");
        fixture.assert_denied(&format_connect_command("control"));
        assert_eq!(fixture.run_confined("find /run/dbus /run/user /run/screen /tmp/.X11-unix -type s; true"), "");
    });
}

#[test]
fn socket_created_later_in_a_session_directory_is_unreachable() {
    for_each_user(|fixture| {
        let paths = ["$S/runtime/late".to_owned(), format!("$S/tmux-{}/late", fixture.uid)];
        let attempts =
            paths.each_ref().map(|path| format!("! {} 2>/dev/null", format_connect_command(path))).join(" && ");
        let script = format!("touch started; until test -e go; do sleep 0.02; done; {attempts}");
        let mut command = ChildGuard(fixture.build_confined_command("", &script).spawn().unwrap());
        wait_until_true("the command starts", || fixture.path("work/started").exists());

        let _servers = paths.each_ref().map(|path| start_unix_listener(fixture, path, "pass"));
        fixture.run_unconfined(&format!(
            "touch go; {} && {}",
            format_connect_command(&paths[0]),
            format_connect_command(&paths[1])
        ));

        assert!(command.0.wait().unwrap().success());
    });
}

#[test]
fn ssh_agent_and_path_entries_in_runtime_directory_remain_accessible() {
    for_each_user(|fixture| {
        fixture.run_unconfined(
            "mkdir $S/runtime/keyring $S/tools; ln -s /bin/true $S/tools/tool; ln -s $S/tools $S/runtime/shell",
        );
        let _servers =
            ["ssh", "control"].map(|name| start_unix_listener(fixture, &format!("$S/runtime/keyring/{name}"), "pass"));

        let script = "PATH=$S/runtime/shell:$PATH SSH_AUTH_SOCK=$S/runtime/keyring/ssh $RUN sh -c \"$1\"";
        let confined_script = format!("tool && {} && ls $S/runtime/keyring", format_connect_command("$SSH_AUTH_SOCK"));
        assert_eq!(run_successfully(fixture.build_shell_command(script).args(["sh", &confined_script])), "ssh");
    });
}

#[test]
fn vsock_and_io_uring_are_refused() {
    // Address family 40 is AF_VSOCK, and system call 425 is io_uring_setup.
    let script = "python3 -c '
import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
for call in [lambda: libc.socket(40, 1, 0), lambda: libc.syscall(425, 0, 0)]:
    print(call(), errno.errorcode[ctypes.get_errno()])'";
    for_each_user(|fixture| assert_eq!(fixture.run_confined(script), "-1 EAFNOSUPPORT\n-1 ENOSYS"));
}
