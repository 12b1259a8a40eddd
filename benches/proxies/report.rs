//! Collects the measurements of each round and renders them as Markdown.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use crate::{
    proxies::Proxy,
    targets::{self, MetricKey, Target},
    workloads::Measurements,
};

/// The measurements and failures of all trials.
#[derive(Default)]
pub(crate) struct Results {
    /// The workload and unit of each table row, in order of first appearance.
    rows: Vec<(&'static str, &'static str)>,
    /// The value of each metric, keyed by round index.
    by_round: HashMap<MetricKey, BTreeMap<u32, f64>>,
    /// The last error message for each workload and proxy.
    failures: BTreeMap<(&'static str, &'static str), String>,
}

impl Results {
    /// Records the measurements or the error of one trial.
    pub(crate) fn add(
        &mut self,
        workload: &'static str,
        proxy: &'static str,
        round: u32,
        outcome: Result<Measurements>,
    ) {
        match outcome {
            Err(error) => {
                self.failures.insert((workload, proxy), format!("{error:#}"));
            }
            Ok(measurements) => {
                for (unit, value) in measurements {
                    if !self.rows.contains(&(workload, unit)) {
                        self.rows.push((workload, unit));
                    }
                    self.by_round.entry(MetricKey { workload, unit, proxy }).or_default().insert(round, value);
                }
            }
        }
    }

    pub(crate) fn has_failures(&self) -> bool {
        !self.failures.is_empty()
    }

    fn has_failed(&self, key: MetricKey) -> bool {
        self.failures.contains_key(&(key.workload, key.proxy))
    }

    /// Returns the value of `key` in each round, or `None` if the proxy failed that workload in any round.
    fn get_rounds(&self, key: MetricKey) -> Option<&BTreeMap<u32, f64>> {
        if self.has_failed(key) { None } else { self.by_round.get(&key) }
    }

    fn summarize(&self, key: MetricKey) -> Option<Summary> {
        Summary::from_values(self.get_rounds(key)?.values().copied())
    }

    /// Summarizes the ratios of `numerator` to `denominator`. Dividing within each round cancels most of the drift in
    /// the machine's speed.
    fn summarize_ratios(&self, numerator: MetricKey, denominator: MetricKey) -> Option<Summary> {
        let numerator = self.get_rounds(numerator)?;
        let denominator = self.get_rounds(denominator)?;
        Summary::from_values(numerator.iter().filter_map(|(round, value)| Some(value / denominator.get(round)?)))
    }
}

/// The minimum, median and maximum of a metric over all rounds.
struct Summary {
    min: f64,
    median: f64,
    max: f64,
}

impl Summary {
    fn from_values(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let min = *values.first()?;
        let max = *values.last()?;
        let count = values.len();
        Some(Self { min, median: values[(count - 1) / 2].midpoint(values[count / 2]), max })
    }

    /// Formats the median, followed by half of the range as a percentage of the median.
    fn format_with_spread(&self) -> String {
        format!("{} ±{:.0}%", format_number(self.median), 50.0 * (self.max - self.min) / self.median.abs())
    }

    fn format_median_and_range(&self) -> [String; 2] {
        [format_number(self.median), format!("{} to {}", format_number(self.min), format_number(self.max))]
    }
}

/// Returns the tables of measurements, targets and the comparison with `--other`, followed by the failures.
pub(crate) fn render_report(results: &Results, proxies: &[Proxy]) -> String {
    let failures =
        results.failures.iter().map(|((workload, proxy), error)| format!("- {proxy} failed {workload}: {error}\n"));
    let parts = [
        render_measurements(results, proxies),
        render_targets(results),
        render_binary_comparison(results),
        failures.collect(),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

/// Returns the table of every metric's median and spread, with one column for each of `proxies`.
fn render_measurements(results: &Results, proxies: &[Proxy]) -> String {
    let rows = results.rows.iter().map(|&(workload, unit)| {
        let cells = proxies.iter().map(|proxy| MetricKey { workload, unit, proxy: proxy.name }).map(|key| {
            let placeholder = if results.has_failed(key) { "failed" } else { "" };
            results.summarize(key).map_or(placeholder.into(), |values| values.format_with_spread())
        });
        [workload.into(), unit.into()].into_iter().chain(cells).collect()
    });
    render_table(
        &["Workload", "Figure"].into_iter().chain(proxies.iter().map(|proxy| proxy.name)).collect::<Vec<_>>(),
        rows,
    )
}

/// Returns the table of the targets whose metrics were measured, and whether each is met.
fn render_targets(results: &Results) -> String {
    let rows = targets::list_targets().into_iter().filter_map(|(key, target)| {
        let format_baseline = |baseline: MetricKey| {
            if baseline.workload == key.workload {
                baseline.proxy.to_owned()
            } else {
                format!("{}'s {}", baseline.proxy, baseline.workload)
            }
        };
        let (description, summary) = match target {
            Target::BetterBy(factor, baseline) => (
                format!("{factor}x better than {}", format_baseline(baseline)),
                results.summarize_ratios(baseline, key)?,
            ),
            Target::AtMost(factor, baseline) => {
                (format!("at most {factor}x {}", format_baseline(baseline)), results.summarize_ratios(key, baseline)?)
            }
            Target::AtLeast(factor, baseline) => {
                (format!("at least {factor}x {}", format_baseline(baseline)), results.summarize_ratios(key, baseline)?)
            }
            Target::Under(limit) => (format!("under {limit}"), results.summarize(key)?),
        };
        let is_met = match target {
            Target::BetterBy(min, _) | Target::AtLeast(min, _) => summary.median >= min,
            Target::AtMost(max, _) | Target::Under(max) => summary.median <= max,
        };
        let [median, range] = summary.format_median_and_range();
        let verdict = if is_met { "met" } else { "**missed**" };
        Some(vec![
            format!("{}, {}", key.workload, key.unit),
            key.proxy.into(),
            description,
            median,
            range,
            verdict.into(),
        ])
    });
    render_table(&["Metric", "Proxy", "Target", "Median", "Range", ""], rows)
}

/// Returns the table of ratios between the binaries of `--sentinel` and `--other`.
fn render_binary_comparison(results: &Results) -> String {
    let rows = results.rows.iter().filter_map(|&(workload, unit)| {
        let sentinel = MetricKey { workload, unit, proxy: "sentinel" };
        let baseline = MetricKey { workload, unit, proxy: "other" };
        let [median, range] = results.summarize_ratios(sentinel, baseline)?.format_median_and_range();
        Some(vec![format!("{workload}, {unit}"), median, range])
    });
    render_table(&["Metric", "sentinel / other", "Range"], rows)
}

/// Returns a Markdown table, or an empty string if there are no `rows`.
fn render_table(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: String = rows.map(|row| format!("| {} |\n", row.join(" | "))).collect();
    if rows.is_empty() {
        rows
    } else {
        format!("| {} |\n|{}\n{rows}", headings.join(" | "), "---|".repeat(headings.len()))
    }
}

/// Formats `value` with three significant digits, or as an integer if it is 1,000 or more.
pub(crate) fn format_number(value: f64) -> String {
    match value.abs() {
        1000.0.. => format!("{},{:03}", value.round() as i64 / 1000, value.abs().round() as i64 % 1000),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}
