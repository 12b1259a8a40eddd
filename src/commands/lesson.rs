//! `sentinel lesson`: records and lists lessons, for one project or for all.

use anyhow::{Result, ensure};
use sentinel_project::{
    memory,
    memory::{LessonRecord, LessonScope},
    records::lesson,
};
use sentinel_util::text::quote_untrusted;

use crate::cli::{
    context::CommandContext,
    output::{format_table_or, format_variant, print_stderr},
    records::print_memory_warnings,
};

const NO_HOME_MESSAGE: &str =
    "global lessons are kept in sentinel's home, which is not available inside `sentinel run`";

#[derive(clap::Subcommand)]
pub(crate) enum LessonCommand {
    /// Record a lesson
    Add {
        /// The lesson, in a few words
        title: String,
        /// What happened, and what to do next time
        detail: String,
        /// Tags to search by
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        tags: Vec<String>,
        /// Store it in sentinel's home, for every project
        #[arg(long)]
        global: bool,
    },
    /// List this project's lessons, and then the global ones
    List {
        /// Only those with this tag
        #[arg(long)]
        tag: Option<String>,
        /// Only the global ones
        #[arg(long)]
        global: bool,
    },
}

pub(crate) fn run(context: &CommandContext, command: LessonCommand) -> Result<()> {
    let (LessonCommand::Add { global, .. } | LessonCommand::List { global, .. }) = command;
    ensure!(!global || !context.is_inside_run(), "{NO_HOME_MESSAGE}; omit --global for project lessons");
    match command {
        LessonCommand::Add { title, detail, tags, .. } => add_lesson(context, &title, &detail, &tags, global),
        LessonCommand::List { tag, .. } => list_lessons(context, tag.as_deref(), global),
    }
}

fn add_lesson(context: &CommandContext, title: &str, detail: &str, tags: &[String], is_global: bool) -> Result<()> {
    let scope = if is_global { LessonScope::Global } else { LessonScope::Project };
    let lesson = lesson::build_lesson(title, detail, tags, scope)?;
    let entry = if is_global {
        lesson::add_global_lesson(&context.home, lesson)?
    } else {
        lesson::add_project_lesson(&context.open_project()?, lesson)?
    };
    let scope_name = if is_global { "every project" } else { "this project" };
    context.print_report(&entry, |entry| {
        format!("[OK] Recorded {} for {scope_name}.", quote_untrusted(&entry.record.title))
    })
}

fn list_lessons(context: &CommandContext, tag: Option<&str>, is_global_only: bool) -> Result<()> {
    let mut lessons = Vec::new();
    if !is_global_only {
        let log = memory::open_migrated_log(&context.open_project()?)?;
        let contents = memory::read_memory(&log)?;
        print_memory_warnings(&contents);
        lessons = lesson::attach_record_ids(&log, contents.lessons)?;
    }
    if context.is_inside_run() {
        print_stderr(&format!("[WARN] Only the project's lessons are listed: {NO_HOME_MESSAGE}."));
    } else {
        lessons.extend(lesson::load_global_lessons(&context.home)?);
    }
    lessons.retain(|entry| tag.is_none_or(|tag| entry.record.has_tag(tag)));

    let rows = lessons.iter().map(|entry| {
        let LessonRecord { title, detail, tags, scope } = &entry.record;
        vec![format_variant(scope), title.clone(), tags.join(","), detail.clone()]
    });
    context
        .print_report(&lessons, |_| format_table_or("No lesson found.", &["SCOPE", "LESSON", "TAGS", "DETAIL"], rows))
}
