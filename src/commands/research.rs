//! `sentinel research`: records a question with its sources, claims and conclusion.

use anyhow::Result;
use sentinel_project::records::{
    find_aggregate, research,
    research::{NumberedResearchItem, ResearchClaim, ResearchDocument, ResearchSource},
};

use crate::cli::{
    context::CommandContext,
    output::{TextBuilder, format_variant},
    records::{NewRecordArgs, print_records},
};

const NOT_PROOF_NOTE: &str = "Research is informational, and never counts as proof.";

#[derive(clap::Args)]
pub(crate) struct ResearchArgs {
    #[command(subcommand)]
    command: ResearchCommand,
    /// The research to work on [default: the newest]
    #[arg(long, global = true, value_name = "NAME")]
    research: Option<String>,
}

#[derive(clap::Subcommand)]
enum ResearchCommand {
    /// Start researching a question
    #[command(alias = "create")]
    Start {
        /// The question
        question: String,
        #[command(flatten)]
        record: NewRecordArgs,
    },
    /// Add a source
    #[command(alias = "add-source")]
    Source(ResearchSource),
    /// Add a claim, linked to the sources that support it
    #[command(alias = "add-claim")]
    Claim(ResearchClaim),
    /// Record a question that the sources leave open
    #[command(alias = "add-question")]
    Question {
        /// The question
        question: String,
    },
    /// Close the research with a conclusion
    Conclude {
        /// The conclusion that the claims support
        conclusion: String,
    },
    /// Show a question with its sources, claims and conclusion
    #[command(alias = "summary")]
    Show {
        /// The research [default: the newest]
        name: Option<String>,
    },
    /// List the research, newest first
    List,
}

pub(crate) fn run(context: &CommandContext, args: ResearchArgs) -> Result<()> {
    let project = &context.open_project()?;
    let name = args.research.as_deref();
    match args.command {
        ResearchCommand::Start { question, record } => {
            let document =
                research::create_research(project, record.name.as_deref().or(name), &question, &record.parents)?;
            context.print_report(&document, |_| format!("[OK] Started the research {}.", document.name))
        }
        ResearchCommand::Source(source) => {
            let document = research::add_source(project, name, &source)?;
            context.print_report(&document, |_| format!("[OK] Added S{} to {}.", document.sources.len(), document.name))
        }
        ResearchCommand::Claim(claim) => {
            let document = research::add_claim(project, name, &claim)?;
            context.print_report(&document, |_| format!("[OK] Added C{} to {}.", document.claims.len(), document.name))
        }
        ResearchCommand::Question { question } => {
            let document = research::add_question(project, name, &question)?;
            context.print_report(&document, |_| format!("[OK] Noted an open question in {}.", document.name))
        }
        ResearchCommand::Conclude { conclusion } => {
            let document = research::conclude_research(project, name, &conclusion)?;
            context.print_report(&document, |_| format!("[OK] Concluded {}. {NOT_PROOF_NOTE}", document.name))
        }
        ResearchCommand::Show { name: explicit_name } => {
            let document = find_aggregate(&project.read_log()?, explicit_name.as_deref().or(name))?;
            context.print_report(&document, format_research)
        }
        ResearchCommand::List => print_records(context, &["RESEARCH", "STATE", "CLAIMS", "QUESTION"], build_row),
    }
}

fn build_row(research: &ResearchDocument) -> Vec<String> {
    let state = if research.conclusion.is_some() { "concluded" } else { "open" };
    vec![research.name.clone(), state.into(), research.claims.len().to_string(), research.question.clone()]
}

fn format_research(research: &ResearchDocument) -> String {
    let mut text = TextBuilder::default();
    text.add_line(format!("Research {}: {}", research.name, research.question));
    for NumberedResearchItem { id, item, .. } in &research.sources {
        text.add_line(format!("  {id} {}", item.title)).add_details(item);
    }
    for NumberedResearchItem { id, item, .. } in &research.claims {
        text.add_line(format!("  {id} {} [{}]", item.claim, item.sources.join(", ")));
        text.add_detail("evidence", item.evidence.as_ref())
            .add_detail("confidence", item.confidence.map(format_variant));
    }
    for question in &research.open_questions {
        text.add_line(format!("  Open question: {question}"));
    }
    text.add_line(format!("Conclusion: {}", research.conclusion.as_deref().unwrap_or("none yet")))
        .add_line(NOT_PROOF_NOTE)
        .build()
}
