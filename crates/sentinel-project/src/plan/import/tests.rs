//! Tests for parsing task files and task lists.

use proptest::{collection::vec, prelude::*, sample::select};
use sentinel_test_util::build_proptest_config;

use super::{markdown::parse_inline_command, task_file::parse_task_file, *};
use crate::plan::StepSpec;

const SAMPLE_TASK_FILE: &str = "---\nname: 2027\nprogress:\n  tasks_total: 9\n---\n# Title\n## Phase 1: Start\n### Wave 1\n\
- [X] GP-1 [P] [W1.2] [beta] First\n\t- FILES: a, b\n  - **Acceptance:** one\n    two\n\n  - Note (today): not this\n    nor this\n  - Verify: `make \\\n    check`\n\
~~- [ ] GP-2 Gone~~\n  - Verify: `false`\n\
````\n```\n- [ ] GP-8 Fenced\n````\n<!--\n- [ ] GP-9 Hidden\n-->\n\
## Later\n* [ ] T003 [US1] Last (depends on GP-1)\n  - Depends on: GP-2\n  - Verfy: `x`\nProse\n  - Verify: `y`\n- [ ] No id\n";

#[test]
fn parses_tasks_and_their_fields() {
    let file = parse_task_file(SAMPLE_TASK_FILE).unwrap();
    let first = StepSpec {
        title: "GP-1 [beta] First".into(),
        success_criteria: Some("one two".into()),
        verify_command: Some("make check".into()),
        is_marked_done: true,
        notes: vec!["Phase 1: Start, Wave 1, may run in parallel, W1.2".into(), "Files: a, b".into()],
        ..StepSpec::default()
    };
    let title = "T003 Last (depends on GP-1)".into();
    let last = StepSpec { title, depends_on: vec![1], notes: vec!["US1".into()], ..StepSpec::default() };
    assert_eq!(
        (file.name.as_deref(), file.title.as_deref(), file.steps),
        (Some("2027"), Some("Title"), vec![first, last])
    );
    let expected_warnings = ["no id", "did you mean verify", "GP-2, which is withdrawn", "tasks_total says \"9\""];
    assert_eq!(file.warnings.len(), expected_warnings.len());
    for (warning, fragment) in file.warnings.iter().zip(expected_warnings) {
        assert!(warning.contains(fragment), "{warning}");
    }
}

#[test]
fn error_starts_with_line_number() {
    for (text, error) in [
        ("- [ ] T1 a\n- [ ] t1 b", "2: t1 is already the id of the task on line 1"),
        ("- [ ] T1 a\n  - Depends on: T7", "2: T1 depends on \"T7\""),
        ("- [ ] T1 a (depends on T2)\n- [ ] T2 b (depends on T1)", "1: a dependency cycle: T1 -> T2 -> T1"),
        ("- [ ] T1 a\n```\n- [ ] T2 b", "2: ``` is never closed"),
        ("---\nname: a\n- [ ] T1 a", "1: the frontmatter is never closed"),
        ("---\nname: [a\n---", "1: the frontmatter is not YAML"),
        ("- [ ] T1 a\n  - Verify: a\n  - Verify: b", "3: T1 has a second Verify"),
        ("\n- [ ] T1 a\n  - Verify: DB_PASSWORD=hunter2 make", "2: T1: its check holds a secret"),
    ] {
        assert!(parse_task_file(text).unwrap_err().to_string().starts_with(error), "{:?}", parse_task_file(text));
    }
}

#[test]
fn strips_backticks_without_losing_commands() {
    for (text, command) in [
        ("make", "make"),
        ("`make`.", "make"),
        ("`` echo `date` ``", "echo `date`"),
        ("`test `wc -l < a` -gt 1`", "test `wc -l < a` -gt 1"),
        ("`make` prints `ok`", "make"),
        ("`a || b`, then `c`", "(a || b) && (c)"),
    ] {
        assert_eq!(parse_inline_command(text).0, command);
    }
}

#[test]
fn parses_task_list_from_json_markdown_and_plain_lines() {
    for text in [r#"["a b", "c"]"#, r#"[{"title": "a b"}, {"title": "c"}]"#, "# List\n- [ ] a b\r\n\n2. c\n", "a b\nc"]
    {
        let titles: Vec<_> = parse_task_list(text, "list").unwrap().0.into_iter().map(|task| task.title).collect();
        assert_eq!(titles, ["a b", "c"]);
    }
}

#[test]
fn quotes_title_as_one_shell_word() {
    let check =
        |check| apply_default_check(StepSpec { title: "it's; $(x)".into(), ..StepSpec::default() }, Some(check));
    assert_eq!(check("grep \"a'\" {task}").unwrap().verify_command.unwrap(), r#"grep "a'" 'it'\''s; $(x)'"#);
    assert!(["cat \"{task}\"", "sh -c 'cat {task}'", "cat \\{task}"].into_iter().all(|text| check(text).is_err()));
}

proptest! {
    #![proptest_config(build_proptest_config(512))]

    #[test]
    fn result_does_not_depend_on_line_endings(
        lines in vec(prop_oneof![select(SAMPLE_TASK_FILE.lines().collect::<Vec<_>>()).prop_map(String::from), "[-*#`~\\[\\] xT1:é]{0,12}"], 0..20),
    ) {
        let file = parse_task_file(&(lines.join("\n") + "\n"));
        prop_assert_eq!(&file, &parse_task_file(&(lines.join(" \r\n") + "\r\n")));
        prop_assert!(file.map_or_else(
            |error| error.to_string().starts_with(|c: char| c.is_ascii_digit()),
            |file| file.steps.len() <= lines.len()
        ));
    }
}
