//! Classifies a task description by the keywords in `config/triage.toml`. The result is a heuristic and has no side
//! effects.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// A task with more words than this is unlikely to be a single step.
const LONG_TASK_WORDS: usize = 60;
const INFLECTION_SUFFIXES: [&str; 6] = ["", "s", "es", "d", "ed", "ing"];

/// A level of model capability, ordered from least to most capable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum ModelProfile {
    #[value(alias = "fast")]
    Utility,
    #[value(alias = "standard")]
    Balanced,
    #[value(alias = "frontier")]
    Strong,
    Max,
}

/// The type of a task and the model that it needs.
#[derive(Debug, Serialize)]
pub struct TaskClassification {
    /// The name of the matching task type.
    pub task_type: &'static str,
    /// Whether the task contains a risk keyword.
    pub risky: bool,
    /// The recommended profile, after escalation for failures.
    pub model_profile: ModelProfile,
    /// The profile before any escalation.
    pub base_profile: ModelProfile,
    /// The keywords that determined the result.
    #[serde(rename = "matched")]
    pub matched_keywords: Vec<&'static str>,
}

/// The workflow that suits a task.
#[derive(Debug, Serialize)]
pub struct WorkflowRecommendation {
    /// The workflow's name.
    pub route: &'static str,
    /// How to use the workflow.
    pub advice: &'static str,
    /// The command that starts the workflow.
    #[serde(rename = "next")]
    pub next_command: &'static str,
    /// The keywords that determined the result.
    #[serde(rename = "matched")]
    pub matched_keywords: Vec<&'static str>,
}

/// Whether a task suits an automated loop.
#[derive(Debug, Serialize)]
pub struct LoopSuitability {
    /// One of `loop`, `supervised` and `direct`.
    pub fit: &'static str,
    /// The reason for the result.
    pub advice: &'static str,
    /// The keywords that determined the result.
    #[serde(rename = "matched")]
    pub matched_keywords: Vec<&'static str>,
}

#[derive(Deserialize)]
struct TriageConfig {
    routes: Vec<WorkflowRule>,
    types: Vec<TaskTypeRule>,
    #[serde(rename = "signs")]
    indicators: IndicatorKeywords,
}

#[derive(Deserialize)]
struct WorkflowRule {
    name: String,
    advice: String,
    #[serde(rename = "next")]
    next_command: String,
    keywords: Vec<String>,
}

#[derive(Deserialize)]
struct TaskTypeRule {
    name: String,
    profile: ModelProfile,
    keywords: Vec<String>,
}

/// Keywords that indicate a property of a task.
#[derive(Deserialize)]
struct IndicatorKeywords {
    risky: Vec<String>,
    /// Keywords of a task whose result a command can verify.
    checkable: Vec<String>,
    #[serde(rename = "repeats")]
    repetitive: Vec<String>,
    /// Keywords of a task whose result only a person can assess.
    #[serde(rename = "judged")]
    subjective: Vec<String>,
}

static TRIAGE_CONFIG: LazyLock<TriageConfig> =
    LazyLock::new(|| toml::from_str(include_str!("../../../config/triage.toml")).expect("config/triage.toml is valid"));

/// The words of a task description, in lower case.
pub struct TokenizedTask(Vec<String>);

impl TokenizedTask {
    /// Splits `text` into words. Returns `None` if it has none.
    pub fn new(text: &str) -> Option<Self> {
        let words: Vec<_> = split_words(text).map(str::to_lowercase).collect();
        if words.is_empty() { None } else { Some(Self(words)) }
    }

    /// Returns the first workflow with a matching keyword. Without one, a risky or long task gets `plan`, and any
    /// other task `direct`.
    pub fn recommend_workflow(&self) -> WorkflowRecommendation {
        let matches = TRIAGE_CONFIG
            .routes
            .iter()
            .map(|rule| (rule, self.find_keywords(&rule.keywords)))
            .find(|(_, matches)| !matches.is_empty());
        let (rule, matched_keywords) = matches.unwrap_or_else(|| {
            let risky = self.find_keywords(&TRIAGE_CONFIG.indicators.risky);
            let name = if risky.is_empty() && self.0.len() <= LONG_TASK_WORDS { "direct" } else { "plan" };
            (
                TRIAGE_CONFIG.routes.iter().find(|rule| rule.name == name).expect("both default routes are configured"),
                risky,
            )
        });
        WorkflowRecommendation {
            route: &rule.name,
            advice: &rule.advice,
            next_command: &rule.next_command,
            matched_keywords,
        }
    }

    /// Classifies the task. `requested_profile` overrides the base profile. Each failure escalates by one level, up to
    /// `Strong`, and `Max` is used only on request.
    pub fn classify(&self, requested_profile: Option<ModelProfile>, failure_count: u32) -> TaskClassification {
        let rule = TRIAGE_CONFIG
            .types
            .iter()
            .find(|rule| rule.keywords.is_empty() || !self.find_keywords(&rule.keywords).is_empty());
        let rule = rule.expect("the last type has no keywords");
        let risks = self.find_keywords(&TRIAGE_CONFIG.indicators.risky);
        let base_profile =
            requested_profile.unwrap_or(if risks.is_empty() { rule.profile } else { ModelProfile::Strong });
        let model_profile = match (base_profile, failure_count) {
            (ModelProfile::Max, _) | (_, 0) => base_profile,
            (ModelProfile::Utility, 1) => ModelProfile::Balanced,
            _ => ModelProfile::Strong,
        };
        let risky = !risks.is_empty();
        let mut matched_keywords = [self.find_keywords(&rule.keywords), risks].concat();
        matched_keywords.sort_unstable();
        matched_keywords.dedup();
        TaskClassification { task_type: &rule.name, risky, model_profile, base_profile, matched_keywords }
    }

    /// Assesses whether the task can run in a loop, which requires something to repeat and a check that ends it.
    pub fn assess_loop_suitability(&self) -> LoopSuitability {
        let IndicatorKeywords { risky, checkable, repetitive, subjective } = &TRIAGE_CONFIG.indicators;
        let matches = [risky, checkable, repetitive, subjective].map(|keywords| self.find_keywords(keywords));
        let [is_risky, is_checkable, is_repetitive, is_subjective] =
            matches.each_ref().map(|keywords| !keywords.is_empty());
        let (fit, advice) = match (is_checkable, is_repetitive) {
            (false, false) => ("direct", "It names no check and nothing to repeat, so a loop would add nothing."),
            _ if is_risky => ("supervised", "A mistake would be costly, so look at each round before the next."),
            _ if is_subjective => ("supervised", "Part of it is a matter of judgement, which no check can settle."),
            (true, true) => ("loop", "It repeats, and a command can tell when it is done."),
            (false, true) => ("supervised", "It repeats, but names no check that could end a loop."),
            (true, false) => ("direct", "It has a check but nothing to repeat: do it once, and run the check."),
        };
        LoopSuitability { fit, advice, matched_keywords: matches.concat() }
    }

    /// Returns the `keywords` that occur in the task as whole words, allowing an inflection suffix.
    fn find_keywords(&self, keywords: &'static [String]) -> Vec<&'static str> {
        let is_inflection = |(word, stem): (&String, &&str)| {
            word.strip_prefix(stem).is_some_and(|suffix| INFLECTION_SUFFIXES.contains(&suffix))
        };
        let occurs = |keyword: &&str| {
            let stems: Vec<_> = split_words(keyword).collect();
            self.0.windows(stems.len()).any(|window| window.iter().zip(&stems).all(is_inflection))
        };
        keywords.iter().map(String::as_str).filter(occurs).collect()
    }
}

fn split_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::{ModelProfile::*, *};

    fn tokenize_task(text: &str) -> TokenizedTask {
        TokenizedTask::new(text).unwrap()
    }

    #[test]
    fn recommends_each_route_matching_whole_words_only() {
        for (text, route) in [
            ("Fix the typo in the README", "direct"),
            ("Implement CSV export", "plan"),
            ("Rotate the production key", "plan"),
            (&"word ".repeat(LONG_TASK_WORDS + 1), "plan"),
            ("I'm not sure how billing should work", "map"),
            ("Compare the two parsers", "research"),
            ("Is this safe-to-merge?", "review"),
            ("Keep fixing until the failing tests pass", "outcome"),
            ("Work through the BACKLOG", "campaign"),
            ("The login page doesn’t work", "failure"),
            ("The server crashes on start", "failure"),
            ("Pick up where we left off", "handoff"),
            ("Write the next prompt", "prompt"),
            ("Show a preview of the planet in the auditorium", "direct"),
        ] {
            assert_eq!(tokenize_task(text).recommend_workflow().route, route, "{text}");
        }
        assert!(TokenizedTask::new(" ?! ").is_none());
    }

    #[test]
    fn failures_escalate_profile_up_to_strong() {
        for (text, requested_profile, failure_count, expected) in [
            ("fix a typo", None, 0, Utility),
            ("fix a typo", None, 1, Balanced),
            ("fix a typo", None, 2, Strong),
            ("fix a typo", None, u32::MAX, Strong),
            ("fix a typo in production", None, 0, Strong),
            ("anything else", None, 0, Balanced),
            ("a security hole", Some(Utility), 0, Utility),
            ("a security hole", Some(Strong), 9, Strong),
            ("fix a typo", Some(Max), 3, Max),
        ] {
            assert_eq!(
                tokenize_task(text).classify(requested_profile, failure_count).model_profile,
                expected,
                "{text} {requested_profile:?} {failure_count}"
            );
        }
    }

    #[test]
    fn loop_requires_check_and_repetition() {
        for (text, fit) in [
            ("fix all the lint warnings", "loop"),
            ("deploy until the tests pass", "supervised"),
            ("iterate until it looks good and CI is green", "supervised"),
            ("tidy every page", "supervised"),
            ("add a test for the parser", "direct"),
            ("install the latest city map", "direct"),
        ] {
            assert_eq!(tokenize_task(text).assess_loop_suitability().fit, fit, "{text}");
        }
    }

    #[test]
    fn every_keyword_matches_itself() {
        let TriageConfig { routes, types, indicators } = &*TRIAGE_CONFIG;
        let lists = routes.iter().map(|rule| &rule.keywords).chain(types.iter().map(|rule| &rule.keywords));
        for list in
            lists.chain([&indicators.risky, &indicators.checkable, &indicators.repetitive, &indicators.subjective])
        {
            for keyword in list {
                assert!(tokenize_task(keyword).find_keywords(list).contains(&keyword.as_str()), "{keyword}");
            }
        }
    }
}
