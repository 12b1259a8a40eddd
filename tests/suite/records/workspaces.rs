//! Tests of the shared workspace file and its local overrides.

use serde_json::{Value, json};

use super::*;

const SHARED_PATH: &str = ".sentinel/workspace.json";
const LOCAL_PATH: &str = ".sentinel/workspace.local.json";

fn create_project() -> TestProject {
    let project = TestProject::with_files(&[("plain/file", "")]);
    project.run_shell("for name in app lib fork; do git init -q $name; done");
    let workspace = json!({
        "repositories": [{ "id": "app", "path": "app", "primary": true, "allowed_paths": ["./src/", "docs"] }, { "id": "lib", "path": "lib" }],
        "task_isolation": "worktree",
        "frozen_paths": ["tests/**"],
        "authorization": { "commit": true, "push": false },
    });
    project.write_file(SHARED_PATH, format!("\u{feff}{workspace:#}").replace('\n', "\r\n"));
    project
}

/// Builds a local configuration that sets `key` to `value` for the repository `app`.
fn build_app_override(key: &str, value: Value) -> Value {
    json!({ "repositories": [{ "id": "app", key: value }] })
}

#[test]
fn local_file_relocates_repository_and_tightens_rules() {
    let project = create_project();

    assert!(run_ok(&project, "workspace show --project app").contains("allowed: docs, src"));
    let local_config = json!({
        "repositories": [{ "id": "app", "path": "fork", "allowed_paths": ["src/ui"] }],
        "frozen_paths": ["ci"],
        "authorization": { "commit": false },
    });
    project.write_file(LOCAL_PATH, local_config.to_string());
    let workspace = run_json(&project, "workspace show");
    assert_eq!(
        workspace["repositories"][0],
        json!({ "id": "app", "path": "fork", "primary": true, "allowed_paths": ["src/ui"] })
    );
    assert_eq!(workspace["frozen_paths"], json!(["ci", "tests"]));
    assert_eq!(workspace["authorization"], json!({ "commit": false, "push": false }));
}

#[test]
fn local_file_cannot_loosen_rules() {
    let project = create_project();
    let external_repository = TestProject::with_git_repository(&[]);
    std::os::unix::fs::symlink(external_repository.root(), project.file_path("link")).unwrap();

    for (local_config, expected_error) in [
        (json!({ "task_isolation": "none" }), "workspace.local.json: task_isolation"),
        (json!({ "authorization": { "push": true } }), "\"push\" would be granted"),
        (json!({ "authorization": { "deploy": true } }), "\"deploy\" would be granted"),
        (json!({ "repositories": [{ "id": "new", "path": "fork" }] }), "would be a new repository"),
        (json!({ "frozen_path": [] }), "did you mean `frozen_paths`"),
        (build_app_override("allowed_paths", json!([])), "\".\" would be allowed"),
        (build_app_override("allowed_paths", json!(["src2"])), "\"src2\" would be allowed"),
        (build_app_override("allowed_paths", json!(["src/../ci"])), "\"ci\" would be allowed"),
        (build_app_override("primary", json!(false)), "the primary one"),
        (
            build_app_override("path", json!("link")),
            "workspace.local.json: repository \"app\": its path \"link\" is outside",
        ),
    ] {
        project.write_file(LOCAL_PATH, local_config.to_string());
        assert_rejected(&project, "workspace show", expected_error);
    }
}

#[test]
fn reports_invalid_workspace() {
    assert_rejected(&TestProject::with_files(&[]), "workspace show", "workspace.json: there is no such file");
    let project = create_project();
    for (repositories, expected_error) in [
        (json!([]), "at least one is required"),
        (json!([{ "id": "a", "path": "plain" }]), "not the top of a git checkout"),
        (json!([{ "id": "a", "path": "gone" }]), "does not exist"),
        (json!([{ "id": "a", "path": "app", "allowed_paths": ["../lib"] }]), "repositories[0].allowed_paths"),
        (json!([{ "id": "a", "path": "app" }, { "id": "a", "path": "lib" }]), "used twice"),
        (json!([{ "id": "a", "path": "app" }, { "id": "b", "path": "./app" }]), "also the path of another repository"),
        (
            json!([{ "id": "a", "path": "app", "primary": true }, { "id": "b", "path": "lib", "primary": true }]),
            "only one",
        ),
    ] {
        project.write_file(SHARED_PATH, json!({ "repositories": repositories }).to_string());
        assert_rejected(&project, "workspace show", expected_error);
    }
}
