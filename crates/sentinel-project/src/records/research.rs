//! Research documents: a question with its sources, claims and conclusion. Research informs a decision and is never
//! evidence.
//!
//! Sentinel does not open the sources, so a claim is only as reliable as whoever read them.

use jiff::Timestamp;
use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Serialize};

use super::{Aggregate, Result, aggregate, aggregate::update_aggregate, review::RatingLevel, validation};
use crate::{
    Project,
    lineage::{LineageKind, LineageRef, PinnedParent},
};

/// An operation that the research document's state does not allow.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ResearchError {
    /// A concluded document is immutable.
    #[error("the research is concluded, so it can no longer change; start another")]
    AlreadyConcluded,
    /// No source has this ID.
    #[error("the research has no source {}; add it with `sentinel research source`", quote_untrusted(.0))]
    NoSuchSource(String),
    /// The claim cites no source.
    #[error("a claim has to name its sources, with --source")]
    MissingSources,
    /// A conclusion requires at least one claim.
    #[error("a conclusion requires a claim; add one with `sentinel research claim`")]
    NoClaims,
}

/// The current state of a research document.
#[derive(Clone, Debug, Serialize)]
pub struct ResearchDocument {
    /// The unique name.
    pub name: String,
    /// The question being researched.
    pub question: String,
    /// When the document was created.
    pub created_at: Timestamp,
    /// The sources, in the order added.
    pub sources: Vec<NumberedResearchItem<ResearchSource>>,
    /// The claims, in the order added.
    pub claims: Vec<NumberedResearchItem<ResearchClaim>>,
    /// The questions that remain open.
    pub open_questions: Vec<String>,
    /// The conclusion, if there is one.
    pub conclusion: Option<String>,
    /// Always false. It tells consumers of the JSON that research is not evidence.
    is_proof: bool,
}

/// A source or a claim, and its ID.
#[derive(Clone, Debug, Serialize)]
pub struct NumberedResearchItem<T> {
    /// The ID, such as `S1` or `C2`.
    pub id: String,
    /// The identifier by which claims refer to a source. Unlike `id`, it does not change in a merge.
    #[serde(skip)]
    key: String,
    /// The source or claim.
    #[serde(flatten)]
    pub item: T,
}

/// A source that claims can cite.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
pub struct ResearchSource {
    /// The source's title
    pub title: String,
    /// The source's URL or path; sentinel does not open it
    #[arg(long)]
    pub url: Option<String>,
    /// What the source is useful for
    #[arg(long, value_name = "TEXT")]
    pub note: Option<String>,
    /// How credible the source is
    #[arg(long, value_name = "LEVEL", ignore_case = true)]
    pub credibility: Option<RatingLevel>,
}

/// A statement and the sources that support it.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
pub struct ResearchClaim {
    /// The claim
    pub claim: String,
    /// The ID of a source that supports the claim, such as S1
    #[arg(long = "source", value_name = "ID", value_delimiter = ',')]
    pub sources: Vec<String>,
    /// The quotation or figures that support the claim
    #[arg(long, value_name = "TEXT")]
    pub evidence: Option<String>,
    /// The confidence in the claim
    #[arg(long, value_name = "LEVEL", ignore_case = true)]
    pub confidence: Option<RatingLevel>,
}

/// A change to a research document.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum ResearchEvent {
    /// The document was created.
    Created {
        /// The question being researched.
        question: String,
        /// The documents that it derives from.
        parents: Vec<PinnedParent>,
    },
    /// A source was added.
    #[serde(rename = "cited")]
    SourceAdded {
        /// The key by which claims refer to it.
        key: String,
        /// The source.
        source: ResearchSource,
    },
    /// A claim was added.
    #[serde(rename = "claimed")]
    ClaimAdded {
        /// The claim, whose `sources` are keys instead of IDs.
        claim: ResearchClaim,
    },
    /// An open question was added.
    #[serde(rename = "wondered")]
    QuestionAdded {
        /// The question.
        question: String,
    },
    /// The research was concluded.
    Concluded {
        /// The conclusion.
        conclusion: String,
    },
}

/// Creates a research document. Without a `name`, one is derived from `question`.
pub fn create_research(
    project: &Project,
    name: Option<&str>,
    question: &str,
    parents: &[LineageRef],
) -> Result<ResearchDocument> {
    let question = validation::sanitize_text("the question", question)?;
    aggregate::create_aggregate(project, name, &question.clone(), parents, |parents| ResearchEvent::Created {
        question,
        parents,
    })
}

/// Adds a source to the document `name`, or to the newest document.
pub fn add_source(project: &Project, name: Option<&str>, input: &ResearchSource) -> Result<ResearchDocument> {
    let source = ResearchSource {
        title: validation::sanitize_text("the title", &input.title)?,
        url: validation::sanitize_optional_text("--url", input.url.as_deref())?,
        note: validation::sanitize_optional_text("--note", input.note.as_deref())?,
        credibility: input.credibility,
    };
    update_open_research(project, name, |_| {
        Ok(ResearchEvent::SourceAdded { key: aggregate::generate_item_key(), source })
    })
}

/// Adds a claim, which must cite at least one existing source.
pub fn add_claim(project: &Project, name: Option<&str>, input: &ResearchClaim) -> Result<ResearchDocument> {
    let claim = validation::sanitize_text("the claim", &input.claim)?;
    let evidence = validation::sanitize_optional_text("--evidence", input.evidence.as_deref())?;
    if validation::check_item_count("--source", &input.sources)?.is_empty() {
        return Err(ResearchError::MissingSources.into());
    }
    update_open_research(project, name, |research| {
        let find_source_key = |id: &String| match validation::parse_item_index('S', id, research.sources.len()) {
            Some(index) => Ok(research.sources[index].key.clone()),
            None => Err(ResearchError::NoSuchSource(id.clone())),
        };
        let sources = input.sources.iter().map(find_source_key).collect::<Result<_, _>>()?;
        Ok(ResearchEvent::ClaimAdded {
            claim: ResearchClaim { claim, sources, evidence, confidence: input.confidence },
        })
    })
}

/// Adds an open question.
pub fn add_question(project: &Project, name: Option<&str>, question: &str) -> Result<ResearchDocument> {
    let question = validation::sanitize_text("the question", question)?;
    update_open_research(project, name, |_| Ok(ResearchEvent::QuestionAdded { question }))
}

/// Concludes the research, which must have at least one claim. The document is then immutable.
pub fn conclude_research(project: &Project, name: Option<&str>, conclusion: &str) -> Result<ResearchDocument> {
    let conclusion = validation::sanitize_text("the conclusion", conclusion)?;
    update_open_research(project, name, |research| {
        if research.claims.is_empty() {
            Err(ResearchError::NoClaims)
        } else {
            Ok(ResearchEvent::Concluded { conclusion })
        }
    })
}

/// Appends the event that `decide` returns, unless the document is concluded.
fn update_open_research(
    project: &Project,
    name: Option<&str>,
    decide: impl FnOnce(&ResearchDocument) -> Result<ResearchEvent, ResearchError>,
) -> Result<ResearchDocument> {
    update_aggregate(project, name, |research: &ResearchDocument, _| {
        if research.conclusion.is_some() {
            return Err(ResearchError::AlreadyConcluded.into());
        }
        Ok(decide(research)?)
    })
}

impl Aggregate for ResearchDocument {
    const KIND: LineageKind = LineageKind::Research;
    type Event = ResearchEvent;

    fn from_creation_event(name: &str, created_at: Timestamp, event: &ResearchEvent) -> Option<Self> {
        let ResearchEvent::Created { question, .. } = event else { return None };
        Some(Self {
            name: name.into(),
            question: question.clone(),
            created_at,
            sources: Vec::new(),
            claims: Vec::new(),
            open_questions: Vec::new(),
            conclusion: None,
            is_proof: false,
        })
    }

    fn apply_event(&mut self, event: ResearchEvent, _: usize) {
        match event {
            ResearchEvent::Created { .. } => {}
            ResearchEvent::SourceAdded { key, source } => {
                self.sources.push(NumberedResearchItem {
                    id: format!("S{}", self.sources.len() + 1),
                    key,
                    item: source,
                });
            }
            ResearchEvent::ClaimAdded { mut claim } => {
                let cited = self.sources.iter().filter(|source| claim.sources.contains(&source.key));
                claim.sources = cited.map(|source| source.id.clone()).collect();
                self.claims.push(NumberedResearchItem {
                    id: format!("C{}", self.claims.len() + 1),
                    key: String::new(),
                    item: claim,
                });
            }
            ResearchEvent::QuestionAdded { question } => self.open_questions.push(question),
            ResearchEvent::Concluded { conclusion } => {
                self.conclusion.get_or_insert(conclusion);
            }
        }
    }

    fn name(&self) -> &str {
        &self.name
    }
}
