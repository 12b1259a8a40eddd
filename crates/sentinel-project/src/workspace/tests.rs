//! Tests for workspace snapshots and denied paths.

use std::{fs, os::unix::fs::symlink, process::Command};

use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;

use super::*;

fn write_file(root: &Path, path: &str, content: &str) {
    let path = root.join(path);
    let _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content));
}

fn list_snapshot_paths(root: &Path, scope: SnapshotScope) -> Vec<String> {
    WorkspaceSnapshot::capture(root, scope, None).unwrap().build_manifest(|_| true).0.into_keys().collect()
}

#[test]
fn only_workspace_ignore_files_apply_and_tracked_files_are_always_included() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    let git = |args: &[&str]| assert!(Command::new("git").args(args).current_dir(root).status().unwrap().success());
    git(&["init", "-q", "--template="]);
    for path in [
        "src/a.rs",
        "src/new.rs",
        "hidden",
        "x.tmp",
        "keep.tmp",
        "node_modules/m.js",
        "MEMORY.md",
        ".sentinel/a",
        ".git/hooks/h",
    ] {
        write_file(root, path, "1");
    }
    git(&["add", "src/a.rs"]);
    write_file(root, ".gitignore", "\u{feff}src/\r\n*.tmp\r\n!keep.tmp\r\n.gitignore\r\n");
    write_file(root, ".git/info/exclude", "hidden");
    assert_eq!(list_snapshot_paths(root, SnapshotScope::Sources), [".gitignore", "hidden", "keep.tmp", "src/a.rs"]);
    let all_paths = ".git/config .git/hooks/h .git/info/exclude .gitignore hidden keep.tmp src/a.rs src/new.rs x.tmp";
    assert_eq!(list_snapshot_paths(root, SnapshotScope::AllFiles).join(" "), all_paths);
}

#[test]
fn detects_edit_with_same_size_and_mtime_even_if_reverted() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    let file = directory.path().join("a");
    write_file(root, "a", "1");
    std::thread::sleep(std::time::Duration::from_millis(30));
    let mut snapshot = WorkspaceSnapshot::capture(root, SnapshotScope::Sources, None).unwrap();
    let modified_time = fs::metadata(&file).unwrap().modified().unwrap();
    let original_digest = snapshot.digest();
    for (content, expects_same_digest) in [("2", false), ("1", true)] {
        write_file(root, "a", content);
        fs::File::open(&file).unwrap().set_modified(modified_time).unwrap();
        assert_eq!(
            (snapshot.refresh().unwrap(), snapshot.digest() == original_digest),
            (vec!["a".into()], expects_same_digest)
        );
    }
}

proptest! {
    #![proptest_config(build_proptest_config(24))]

    #[test]
    fn cached_snapshot_matches_uncached_snapshot(
        edits in prop::collection::vec(("([ab]/){0,2}([abc]|\\.gitignore)", "!?[abc]/?", 0..5u8, any::<bool>()), 1..16),
    ) {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().join("tree");
        let cache = directory.path().join("cache");
        fs::create_dir(&root).unwrap();
        for (path, content, action, waits_for_stable_fingerprint) in edits {
            match action {
                0 => drop(fs::remove_file(root.join(&path)).or_else(|_| fs::remove_dir_all(root.join(&path)))),
                1 if !path.ends_with("ignore") => drop(symlink("nowhere", root.join(&path))),
                _ => write_file(&root, &path, &content),
            }
            std::thread::sleep(std::time::Duration::from_millis(if waits_for_stable_fingerprint { 25 } else { 0 }));
            let [cached, fresh] = [Some(cache.clone()), None]
                .map(|cache| WorkspaceSnapshot::capture(&root, SnapshotScope::Sources, cache).unwrap());
            prop_assert_eq!(cached.build_manifest(|_| true), fresh.build_manifest(|_| true));
            prop_assert_eq!(cached.digest(), fresh.digest());
        }
    }
}

#[test]
fn finds_denied_files_except_packages_exceptions_and_committed_files() {
    let directory = tempfile::tempdir().unwrap();
    let user_home = directory.path();
    let project = &directory.path().join("p");
    let paths = ".ssh/id .netrc other/.env p/.env p/.env.example p/api/.env p/test.key p/edited.key p/listed.key \
                 p/node_modules/a.key p/env/site-packages/a.key p/vault/a p/vault/b p/half/a p/half/open";
    for path in paths.split(' ') {
        write_file(user_home, path, path);
    }
    for args in ["init -q --template=", "add test.key edited.key", "add -N listed.key"] {
        assert!(git::build_command(project, args.split(' ')).status().unwrap().success());
    }
    write_file(project, "edited.key", "a real one");
    let deny = ".env .env.* !.env.example *.key ~/.ssh ~/.netrc ~/.aws vault half !half/open";
    let deny = sentinel_core::policy::guards::PathPatternSet::from_patterns(deny.split(' ')).unwrap();
    let denied = denied_paths::find_denied_paths(
        &deny,
        sentinel_core::policy::guards::PathAnchors { project_root: project, user_home },
    )
    .unwrap();
    let mut denied: Vec<_> = denied.iter().map(|path| format_path(path.strip_prefix(user_home).unwrap())).collect();
    denied.sort();
    assert_eq!(denied.join(" "), ".netrc .ssh p/.env p/api/.env p/edited.key p/half/a p/listed.key p/vault");
}
