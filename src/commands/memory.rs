//! `sentinel memory`: stores, lists, searches and clears the facts in MEMORY.md.

use std::num::NonZeroUsize;

use anyhow::Result;
use sentinel_project::{
    memory::{FactCategory, load_memory, search_memory},
    records::facts,
};
use sentinel_util::text::{quote_untrusted, truncate_chars};
use serde_json::json;

use crate::cli::{
    context::CommandContext,
    output::{format_count, format_table_or, format_variant},
    records::print_memory_warnings,
};

/// The length of a timestamp without its fraction and time zone.
const TIMESTAMP_CHARS: usize = 19;

#[derive(clap::Subcommand)]
pub(crate) enum MemoryCommand {
    /// Store a value under a key, replacing any existing value
    Set {
        /// The key
        key: String,
        /// The value
        #[arg(allow_negative_numbers = true)]
        value: String,
        /// The category of the entry
        #[arg(long, default_value = "fact", ignore_case = true)]
        category: FactCategory,
    },
    /// Show the stored entries
    Get {
        /// Only entries with this text in their key or value
        query: Option<String>,
        /// Only this category
        #[arg(long, ignore_case = true)]
        category: Option<FactCategory>,
    },
    /// Find actions, facts, lessons, summaries and notes in MEMORY.md by their words
    Search {
        /// The search terms; all must match, in any order, case or inflection
        #[arg(required = true)]
        words: Vec<String>,
        /// The maximum number of results
        #[arg(long, default_value = "20", value_name = "N")]
        limit: NonZeroUsize,
    },
    /// Clear one key or all keys; the log still holds the old values
    Clear {
        /// The key
        #[arg(required_unless_present = "all")]
        key: Option<String>,
        /// Every key
        #[arg(long, conflicts_with = "key")]
        all: bool,
    },
}

pub(crate) fn run(context: &CommandContext, command: MemoryCommand) -> Result<()> {
    let project = &context.open_project()?;
    match command {
        MemoryCommand::Set { key, value, category } => {
            context.print_report(&facts::set_fact(project, &key, &value, category)?, |fact| {
                let masking_note = if fact.value == value.trim() { "" } else { " A secret in it was masked." };
                format!("[OK] Remembered {}.{masking_note}", quote_untrusted(&fact.key))
            })
        }
        MemoryCommand::Get { query, category } => {
            let contents = load_memory(project)?;
            print_memory_warnings(&contents);
            let facts = facts::filter_facts(contents, &query.unwrap_or_default(), category);
            let rows =
                facts.iter().map(|fact| vec![fact.key.clone(), format_variant(fact.category), fact.value.clone()]);
            context.print_report(&facts, |_| format_table_or("Nothing found.", &["KEY", "CATEGORY", "VALUE"], rows))
        }
        MemoryCommand::Search { words, limit } => {
            let matches = search_memory(project, &words.join(" "), limit.get())?;
            let rows = matches.iter().map(|entry| {
                let parts = [&*entry.title, &entry.text].into_iter().filter(|part| !part.is_empty());
                vec![
                    truncate_chars(&entry.timestamp, TIMESTAMP_CHARS).into(),
                    entry.kind.clone(),
                    parts.collect::<Vec<_>>().join(": "),
                ]
            });
            context.print_report(&matches, |_| format_table_or("Nothing found.", &["TIME", "KIND", "ENTRY"], rows))
        }
        MemoryCommand::Clear { key, .. } => {
            let keys = facts::clear_facts(project, key.as_deref())?;
            context.print_report(&json!({ "cleared": keys }), |_| {
                format!("[OK] Cleared {}.", format_count(keys.len(), "key"))
            })
        }
    }
}
