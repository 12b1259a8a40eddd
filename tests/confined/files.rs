//! File system isolation: hidden paths, read-only paths, mounts, devices and inherited descriptors.
//!
//! In the shell scripts, `$S` is the fixture's root directory, and `$RUN` runs a command under `sentinel run`.

use crate::fixture::{capture_failure, for_each_user, run_successfully};

#[test]
fn hidden_paths_cannot_be_read_or_changed() {
    for_each_user(|fixture| {
        for action in [
            "cat $S/link/home/ca.key",
            "cat $S/data/home/public/../ca.key",
            "cat $S/etc/token",
            "cat $S/link/home/admin.token",
            "cat $S/etc/policy.toml",
            "echo '# more' >> $S/etc/policy.toml",
            "true >> $S/link/home/ledger.db",
            "echo more >> $S/etc/token",
            "echo more >> $S/link/home/ca.key",
            "touch $S/link/home/new",
            "chmod 700 $S/link/home",
            "ln $S/link/home/ca.key linked",
            "cat /proc/[0-9]*/root$S/etc/token 2>/dev/null | grep secret",
        ] {
            fixture.assert_denied(action);
        }
        assert_eq!(fixture.run_confined("ls -A /dev/.sentinel"), "");
    });
}

#[test]
fn read_only_paths_can_be_read_and_not_changed() {
    for_each_user(|fixture| {
        let read_script = "head -qn 1 $S/link/home/public/ca-bundle.pem $S/etc/roots.pem | uniq -c";
        assert_eq!(fixture.run_confined(read_script).trim(), "2 -----BEGIN CERTIFICATE-----");

        for action in [
            "echo '# more' >> $S/etc/roots.pem",
            "echo more >> $S/link/home/public/ca-bundle.pem",
            "touch $S/link/home/public/new",
            "ln $S/etc/roots.pem linked",
            "chmod 755 $S/bin/sentinel",
            "cp $S/bin/sentinel $S/bin/new && mv $S/bin/new $S/bin/sentinel",
        ] {
            fixture.assert_denied(action);
        }
    });
}

#[test]
fn protected_paths_and_their_ancestors_cannot_be_replaced() {
    for_each_user(|fixture| {
        for name in ["/data/home", "/data", "/link", "/etc", "/etc/token", "/etc/policy.toml", "/bin", ""] {
            fixture.assert_denied(&format!("mv $S{name} $S{name}.old && mv $S{name}.old $S{name}"));
        }
        fixture.assert_denied("ln -sfn data $S/link");
        fixture.assert_denied("rm $S/etc/roots.pem");
    });
}

#[test]
fn command_keeps_its_user_and_file_access() {
    for_each_user(|fixture| {
        assert_eq!(
            fixture.run_confined("id -u; id -g; pwd; umask"),
            fixture.run_unconfined("id -u; id -g; pwd; umask")
        );

        // `ln` and `os.rename` fail where a mount splits the file system.
        fixture.run_confined(
            "echo mine > a && ln a $S/data/b && ln -s a c && python3 -c \"import os; os.rename('a', '$S/etc/a')\" &&
             head -c 1 /dev/urandom > /dev/null && test -w /dev/shm && python3 -c 'import os; os.openpty()'",
        );
        assert_eq!(fixture.run_unconfined("cat $S/link/b"), "mine");

        if fixture.uid == 0 {
            fixture.run_unconfined("echo theirs > other; chown 1234:1234 other; chmod 600 other");
            let script = "cat other && chown 4321 other && setpriv --reuid 4321 --regid 4321 --clear-groups id -u";
            assert_eq!(fixture.run_confined(script), "theirs\n4321");
        }
    });
}

#[test]
fn mounts_cannot_be_undone() {
    for_each_user(|fixture| {
        let script = "for nest in '' 'unshare -Ur' 'unshare -Urm'; do
            $nest umount -l $S/data/home && echo unmounted
            $nest mount -o remount,bind,rw $S/etc/roots.pem && echo remounted
            $nest mount --bind $S work && echo bound
            $nest cat $S/data/home/ca.key
        done; unshare -Ur id -u";
        assert_eq!(fixture.run_confined(script), "0");
        fixture.assert_denied("unshare -Urm mount -t tmpfs none $S/work");
    });
}

#[test]
fn bind_mounts_of_protected_paths_are_protected() {
    for_each_user(|fixture| {
        let script = r#"mkdir 'whole tree' home; touch key
            unshare -Urm sh -c 'mount --bind $S "whole tree"; mount --bind $S/data/home home
            mount --bind $S/data/home/ca.key key
            try="cat whole*/data/home/ca.key whole*/etc/token home/ca.key key | grep -o -e secret -e BEGIN; touch whole*/etc/roots.pem && echo touched"
            $RUN sh -c "$try"; echo ---; sh -c "$try"'"#;
        assert_eq!(fixture.run_unconfined(script), "---\nBEGIN\nsecret\nBEGIN\nBEGIN\ntouched");
    });
}

#[test]
fn kernel_controls_and_devices_are_inaccessible() {
    for_each_user(|fixture| {
        let script = r#"find /dev -type b; ls -d /dev/mem /dev/kmsg /dev/input /dev/uinput /dev/vsock /dev/tty0
            find /proc/sys/kernel/core_pattern /proc/sys/vm /proc/sysrq-trigger -type f -writable
            find /sys/kernel /sys/fs /sys/power -maxdepth 3 -type f -writable; true"#;
        assert_eq!(fixture.run_confined(script), "");

        if fixture.uid == 0 {
            fixture.run_unconfined("mknod null c 1 3");
            fixture.assert_denied("echo > null");
            fixture.assert_denied("mknod zero c 1 5");
        }
    });
}

#[test]
fn hidden_working_directory_or_missing_path_prevents_start() {
    for_each_user(|fixture| {
        let (exit_code, stderr) =
            capture_failure(fixture.build_confined_command("", "cat ca.key").current_dir(fixture.path("data/home")));
        assert!(exit_code == Some(1) && stderr.contains("hidden from the command"), "{stderr}");

        let listing = run_successfully(
            fixture
                .build_confined_command("", "ls ca-bundle.pem; ! cat ../ca.key")
                .current_dir(fixture.path("data/home/public")),
        );
        assert_eq!(listing, "ca-bundle.pem");

        fixture.run_unconfined("rm $S/etc/roots.pem");
        let (exit_code, stderr) = capture_failure(&mut fixture.build_confined_command("", "touch ran"));
        assert!(exit_code == Some(1) && stderr.contains("roots.pem"), "{stderr}");
        assert!(!fixture.path("work/ran").exists());
    });
}

#[test]
fn only_descriptors_that_expose_no_protected_path_are_inherited() {
    for_each_user(|fixture| {
        let redirections = "3< $S 4< $S/etc/token 5< $S/etc/roots.pem 6> log 7<&0";
        let script = "for n in 3 4 5 6 7 8 9; do test -e /proc/self/fd/$n && echo $n; done; true";
        assert_eq!(fixture.run_unconfined(&format!("echo | $RUN sh -c '{script}' {redirections}")), "6\n7");
        assert_eq!(fixture.run_unconfined(&format!("echo | sh -c '{script}' {redirections}")), "3\n4\n5\n6\n7");

        for input in ["$S", "$S/etc/roots.pem"] {
            let (exit_code, stderr) =
                capture_failure(&mut fixture.build_shell_command(&format!("$RUN true < {input}")));
            assert!(exit_code == Some(1) && stderr.contains("standard input"), "{stderr}");
        }
    });
}
