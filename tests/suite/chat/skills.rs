//! Tests of skill discovery and parsing, and of how skills configure a chat session.

use std::fs;

use serde_json::Value;

use super::{ChatHarness, assert_contains};
use crate::support::{
    binary::CommandOutput,
    llm_provider::{MockLlmResponse, build_text_response},
};

/// A sample skill file that defines the skill named `money`.
const MONEY_SKILL: &str = include_str!("SKILL.md");

impl ChatHarness {
    fn write_skill(&self, name: &str, frontmatter: &str) {
        self.project
            .write_file(&format!(".sentinel/skills/{name}/SKILL.md"), format!("---\n{frontmatter}\n---\nBe {name}."));
    }

    fn run_skills(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::capture(&mut self.build_command(&[&["skills"], args].concat()))
    }
}

#[test]
fn orders_skills_by_priority_and_combines_limits() {
    ChatHarness::for_each_provider(&[build_text_response("Hi")], |chat| {
        chat.project.write_file(".mythos/skills/money/SKILL.md", MONEY_SKILL);
        chat.write_skill("brief", "budget-multiplier: 2\nmax-output-tokens: 9000");
        let outcome = chat.run_json(0, &["hello", "-s", "brief", "-s", "Money", "-s", ".mythos/skills/money"]);
        assert_eq!(outcome["budget"]["tokens"]["limit"], 1_500_000);
        let request = &chat.model.received_requests()[0];
        let request_body = request.to_string();
        assert!(request_body.find("whole cents").unwrap() < request_body.find("Be brief.").unwrap());
        assert_eq!(request_body.matches("whole cents").count(), 1);
        assert_eq!(request["max_tokens"].as_u64(), Some(4000));
    });
}

#[test]
fn rejects_conflicting_skills() {
    let chat = ChatHarness::new("openai", []);
    chat.project.write_file("money.md", MONEY_SKILL);
    chat.write_skill("quick-draft", "force-provider: openai");
    chat.write_skill("other", "force-provider: anthropic");

    for (args, expected_error) in [
        (["-s", "money.md"], "money is incompatible with quick-draft"),
        (["-s", "other"], "ask for different providers"),
        (["--provider", "deepseek"], "ask for different providers"),
        (["-s", "othr"], "did you mean other?"),
    ] {
        let stderr = chat.run(&[&["hello", "-s", "quick-draft"], &args[..]].concat()).assert_exit_code(1).stderr;
        assert_contains(&stderr, expected_error);
    }

    assert_eq!(chat.count_model_calls(), 0);
}

#[test]
fn skill_sets_timeout_and_disables_fallback() {
    let chat = ChatHarness::new(
        "anthropic",
        [MockLlmResponse::Stalled("Hm".into()), build_text_response("From the fallback")],
    );
    chat.write_skill("strict", "timeout-ms: 50\nallow-fallback: false");
    let output = CommandOutput::capture(
        chat.build_chat_command(&["hello", "-s", "strict"]).envs(chat.model.build_env_vars("openai", "127.0.0.1")),
    );

    assert_contains(&output.assert_exit_code(1).stderr, "No provider answered: anthropic did not finish within 50 ms.");
}

#[test]
fn nearest_skill_shadows_others_with_same_name() {
    let chat = ChatHarness::new("openai", []);
    let project = &chat.project;
    let home = &chat.project.home;
    let search_directories = [
        home.file_path("user/.mythos-router"),
        home.file_path(""),
        project.file_path(".mythos"),
        project.file_path(".sentinel"),
    ];

    for (index, directory) in search_directories.iter().enumerate() {
        fs::create_dir_all(directory.join("skills/one")).unwrap();
        fs::write(directory.join("skills/one/SKILL.md"), index.to_string()).unwrap();
        assert_eq!(chat.run_skills(&["show", "one", "--json"]).parse_json()["instructions"], index.to_string());
    }

    assert_eq!(chat.run_skills(&["list", "--json"]).parse_json().as_array().map(Vec::len), Some(1));
}

#[test]
fn new_creates_valid_skill_and_never_overwrites() {
    let chat = ChatHarness::new("openai", []);

    chat.run_skills(&["new", "House Rules"]).assert_exit_code(0);
    chat.run_skills(&["new", "mine", "--global"]).assert_exit_code(0);
    assert_eq!(
        chat.run_skills(&["check"]).assert_exit_code(0).stdout,
        "[OK] house-rules can be used.\n[OK] mine can be used.\n"
    );
    assert_contains(&chat.run_skills(&["new", "house-rules"]).assert_exit_code(1).stderr, "already exists");
}

#[test]
fn parsing_tolerates_bom_line_endings_and_key_spelling() {
    let chat = ChatHarness::new("openai", []);

    let parse_skill = |text: String| -> Value {
        chat.project.write_file("money.md", text);
        chat.run_skills(&["show", "money.md", "--json"]).assert_exit_code(0).parse_json()
    };
    let expected = parse_skill(MONEY_SKILL.into());
    assert_eq!(expected["priority"].as_u64(), Some(80));
    assert_eq!(expected["allow_fallback"].as_bool(), Some(false));
    assert_eq!(parse_skill(format!("\u{feff}\n{MONEY_SKILL}").replace('\n', " \r\n")), expected);
    assert_eq!(
        parse_skill(MONEY_SKILL.replace("allow-fallback: false", "Allow_Fallback: FALSE").replace(":\n  -", ":")),
        expected
    );
}

#[test]
fn check_reports_every_invalid_skill() {
    let chat = ChatHarness::new("openai", []);
    let cases = [
        ("allow-falback: false", "did you mean `allow-fallback`?"),
        ("budget-multiplier: 1,5", "must be a number such as 1.5"),
        ("timeout-ms: 0", "above 0"),
        ("force-provider: nobody", "no provider named"),
        ("name: [", "not YAML"),
        ("license: MIT\nrequires-tools: no-such-tool", "is not on the PATH"),
    ];

    for (index, (frontmatter, _)) in cases.iter().enumerate() {
        chat.write_skill(&format!("s{index}"), frontmatter);
    }

    let output = chat.run_skills(&["check"]).assert_exit_code(2).stdout;
    for (_, expected_error) in cases {
        assert_contains(&output, expected_error);
    }

    chat.run_skills(&["check", "s5"]).assert_exit_code(0);
    assert_eq!(chat.run_skills(&["list"]).assert_exit_code(0).stdout.matches("(broken").count(), 5);
}

#[test]
fn symlinked_skill_must_resolve_to_markdown() {
    let chat = ChatHarness::new("openai", [build_text_response("Hi")]);
    chat.project.run_shell(
        "echo hush > .env; echo Be brief. > brief.md; mkdir -p .mythos/skills/a .mythos/skills/b; cd .mythos/skills; \
         ln -s ../../../.env a/SKILL.md; ln -s ../../../brief.md b/SKILL.md",
    );

    assert_contains(&chat.run(&["hello", "-s", "a"]).assert_exit_code(1).stderr, "not Markdown");
    chat.run(&["hello", "-s", "b"]).assert_exit_code(0);
    assert_eq!(chat.count_model_calls(), 1);
}
