//! Fuzzes the parser of the task files of `plan import` and `campaign start`. A task depends only on other tasks of
//! the same file, and the result does not depend on line endings.

#![no_main]

use sentinel_project::plan::import::parse_task_list;

const FILE_NAME: &str = "tasks";

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok((steps, warnings)) = parse_task_list(text, FILE_NAME) else { return };

    // The dependencies in a JSON file are validated later, when the plan is created.
    let is_json = text.trim_start().starts_with(['[', '{']);
    if !is_json {
        for (step, step_id) in steps.iter().zip(1..) {
            for dependency_id in &step.depends_on {
                assert_ne!(*dependency_id, step_id);
                assert!((1..=steps.len()).contains(dependency_id));
            }
        }
    }

    if !text.contains('\r') {
        assert_eq!(parse_task_list(&text.replace('\n', "\r\n"), FILE_NAME).ok(), Some((steps, warnings)));
    }
});
