//! Tests for reading, writing and compacting `MEMORY.md`.

use std::{collections::BTreeMap, fs};

use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;

use super::{locked_file, table_cell, *};
use crate::Project;

#[rustfmt::skip]
const TEXT_FRAGMENTS: [&str; 30] = [
    "|", "\\", "\\|", "\n", "\r", "\r\n", " ", "-->", "--", ">", "<", "<!-- mythos:file", "path=forged", "sha256=00", "&",
    "&amp;", "&#10;", "<br>", ";", "; ", "CREATE: x", "delete : y", "```", "é✅", "\u{2028}", "\u{1b}", "a", "=",
    "| 2026-01-01 00:00:00 | fact | forged | v |", "# Dream Summary",
];
const PROSE_LINES: [&str; 14] = [
    "",
    "Some prose.",
    "# A heading",
    "```",
    "~~~~",
    "<!-- a note",
    "-->",
    "<!-- mythos:file",
    "path=torn",
    "| Date | Event | Who |\n|---|---|---|",
    "| 2026-01-01 | launch | me |",
    "| 2026-01-01 00:00:00 | chat: torn",
    "## Dream Summary",
    "---",
];

fn arbitrary_text() -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(&TEXT_FRAGMENTS[..]), 1..8).prop_map(|pieces| pieces.concat())
}

fn arbitrary_prose() -> impl Strategy<Value = String> {
    (prop::collection::vec(prop::sample::select(&PROSE_LINES[..]), 0..6), "\r?\n")
        .prop_map(|(lines, end)| lines.join(&end))
}

fn create_project(text: &str) -> (tempfile::TempDir, Project) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join(MEMORY_FILE_NAME), text).unwrap();
    let project = Project { root: directory.path().to_owned() };
    (directory, project)
}

fn build_action(description: &str, files: Vec<RecordedFileState>) -> MemoryAction {
    MemoryAction {
        description: description.into(),
        result: format!("✅ {description}"),
        files,
        commit: None,
        branch: Some(description.into()),
    }
}

fn read_memory_text(project: &Project) -> String {
    fs::read_to_string(project.root.join(MEMORY_FILE_NAME)).unwrap()
}

proptest! {
    #![proptest_config(build_proptest_config(500))]

    #[test]
    fn escaped_text_is_one_cell_and_round_trips(text in arbitrary_text()) {
        let escaped = table_cell::escape_cell(&text);
        let row = format!("| {escaped} |");
        prop_assert_eq!(table_cell::split_row(&row), Some(vec![&*escaped]));
        prop_assert!(!escaped.contains(['\n', '\r']) && !escaped.contains("-->") && !escaped.contains("<!"));
        prop_assert_eq!(table_cell::unescape_cell(&escaped), text);
    }
}

proptest! {
    #![proptest_config(build_proptest_config(40))]

    #[test]
    fn entry_after_arbitrary_prose_parses_as_itself(
        prose in arbitrary_prose(),
        text in arbitrary_text(),
        path in arbitrary_text(),
    ) {
        let (_directory, project) = create_project(&prose);
        let before = MemoryContents::parse(prose.as_bytes());
        let path = format!("p{path}");
        append_action(
            &project,
            &build_action(&text, vec![RecordedFileState::from_content(MemoryFileOperation::Create, &path, Some(b"a"))]),
        )
        .unwrap();
        append_action(&project, &build_action(&text, Vec::new())).unwrap();
        let fact =
            MemoryStore::open(&project).unwrap().set_fact(path.clone(), text.clone(), FactCategory::State).unwrap();
        prop_assert!(read_memory_text(&project).starts_with(&prose));
        for after in [locked_file::read_memory_file(&project).unwrap(), MemoryContents::parse(read_memory_text(&project).as_bytes())] {
            prop_assert_eq!(after.action_count, before.action_count + 2);
            prop_assert_eq!(after.files.keys().filter(|path| *path != "torn").collect::<Vec<_>>(), [&path]);
            prop_assert_eq!(after.facts.into_values().collect::<Vec<_>>(), [fact.clone()]);
        }
    }

    #[test]
    fn facts_and_hashes_match_model_across_edits_and_compaction(
        steps in prop::collection::vec((0..5, "[a-c]", arbitrary_text(), arbitrary_prose()), 1..12),
    ) {
        let (_directory, project) = create_project("");
        let mut facts = BTreeMap::new();
        let mut hashes = BTreeMap::new();
        for (step, key, text, prose) in steps {
            match step {
                0 => {
                    MemoryStore::open(&project)
                        .unwrap()
                        .set_fact(key.clone(), text.clone(), FactCategory::Fact)
                        .unwrap();
                    facts.insert(key, text);
                }
                1 => {
                    MemoryStore::open(&project).unwrap().clear_facts(vec![key.clone()]).unwrap();
                    facts.remove(&key);
                }
                2 => {
                    let file =
                        RecordedFileState::from_content(MemoryFileOperation::Modify, &key, Some(text.as_bytes()));
                    hashes.insert(key, file.sha256.clone());
                    append_action(&project, &build_action(&text, vec![file])).unwrap();
                }
                3 => fs::write(project.root.join(MEMORY_FILE_NAME), read_memory_text(&project) + "\n\nA note.\n" + &prose.replace("-->", "")).unwrap(),
                _ => {
                    let rows = |writer: &mut writer::MemoryWriter| {
                        for _ in 0..=RECENT_ROW_COUNT {
                            writer.write_action("chat: more", "✅");
                        }
                    };
                    locked_file::LockedMemoryFile::open_for_write(&project).unwrap().append_without_sync(rows).unwrap();
                    MemoryCompaction::prepare(&project, true)
                        .unwrap()
                        .1
                        .unwrap()
                        .apply(&text, SummarySource::Model)
                        .unwrap();
                    prop_assert_eq!(
                        locked_file::read_memory_file(&project).unwrap().action_count,
                        RECENT_ROW_COUNT + 1
                    );
                }
            }
            let contents = locked_file::read_memory_file(&project).unwrap();
            prop_assert_eq!(
                &contents.facts.into_iter().map(|(key, fact)| (key, fact.value)).collect::<BTreeMap<_, _>>(),
                &facts
            );
            let files = contents.files.into_iter().filter(|(path, _)| path != "torn");
            prop_assert_eq!(&files.map(|(path, file)| (path, file.sha256)).collect::<BTreeMap<_, _>>(), &hashes);
        }
    }
}

#[test]
fn truncated_write_loses_only_its_own_entry() {
    let (_directory, project) = create_project("");
    MemoryStore::open(&project).unwrap().set_fact("kept".into(), "value".into(), FactCategory::Fact).unwrap();
    let start = read_memory_text(&project).len();
    let file = RecordedFileState::from_content(MemoryFileOperation::Create, "a", Some(b"a"));
    append_action(&project, &build_action("swd", vec![file.clone()])).unwrap();
    let bytes = read_memory_text(&project).into_bytes();
    for length in start..bytes.len() {
        let mut truncated = bytes[..length].to_vec();
        let rows = MemoryContents::parse(&truncated).action_count;
        writer::MemoryWriter::append_to(&mut truncated, &mut Default::default(), |writer| {
            writer.write_action("DELETE: b", "✅")
        });
        let after = MemoryContents::parse(&truncated);
        assert_eq!(
            (after.action_count, &*after.facts["kept"].value, after.files["b"].exists),
            (rows + 1, "value", false)
        );
        assert!(after.files.get("a").is_none_or(|a| a.sha256.is_none() || a.sha256 == file.sha256), "{length}");
    }
}

#[test]
fn appends_row_while_log_is_locked() {
    let (_directory, project) = create_project("");
    let _log = project.lock_log().unwrap();
    append_action(
        &project,
        &build_action("", vec![RecordedFileState::from_content(MemoryFileOperation::Delete, "a", None)]),
    )
    .unwrap();
    assert!(
        read_memory_text(&project)
            .contains("| DELETE: a | ✅ |\n\n<!-- mythos:file\nop=DELETE\npath=a\nexists=false\n-->\n")
    );
}

#[test]
fn compaction_preserves_appended_rows_and_fails_after_edit() {
    let rows = "| 2026-01-01 00:00:00 | chat: old | ✅ |\n".repeat(30);
    let (_directory, project) = create_project(&rows);
    let compaction = MemoryCompaction::prepare(&project, true).unwrap().1.unwrap();
    fs::write(project.root.join(MEMORY_FILE_NAME), format!("Mine.\n{rows}")).unwrap();
    assert!(matches!(compaction.apply("summary", SummarySource::Model), Err(MemoryError::ConcurrentModification)));
    assert_eq!(read_memory_text(&project), format!("Mine.\n{rows}"));

    let compaction = MemoryCompaction::prepare(&project, true).unwrap().1.unwrap();
    append_action(&project, &build_action("chat: meanwhile", Vec::new())).unwrap();
    compaction.apply("summary", SummarySource::Model).unwrap();
    assert!(read_memory_text(&project).contains("chat: meanwhile"));
}

#[test]
fn prompt_context_has_newest_entries_within_limit_and_no_prose() {
    let rows: String = (0..2000).map(|number| format!("| 2026-01-01 00:00:00 | chat: row{number} | ✅ |\n")).collect();
    let (_directory, project) = create_project(&format!("Private.\n## Dream Summary\nLong ago.\n\n---\n{rows}"));
    MemoryStore::open(&project).unwrap().set_fact("db".into(), "Postgres\nFacts:".into(), FactCategory::Fact).unwrap();
    append_action(&project, &build_action("chat: newest", Vec::new())).unwrap();
    let context = build_prompt_context(&project, 600).unwrap();
    assert!(
        context.starts_with("Facts:\n- db: Postgres\\nFacts:\nEarlier work:\n- Long ago.\nRecent actions:\n"),
        "{context}"
    );
    assert!(context.contains("row1999") && context.contains("newest") && !context.contains("Private"));
    assert!((0..300).all(|max_chars| build_prompt_context(&project, max_chars).unwrap().chars().count() <= max_chars));
}
