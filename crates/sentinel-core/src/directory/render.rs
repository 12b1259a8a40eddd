//! Renders a directory as a self-contained HTML page, and a badge as an SVG image that embeds its signed record.

use askama::Template;
use base64::prelude::*;
use sentinel_util::text::truncate_chars;

use super::{DirectoryProvider, ProviderBadge, ProviderDirectory};
use crate::money::Usd;

const RECORD_START_TAG: &str = "<metadata id=\"sentinel-badge\">";
/// A host name of 253 bytes plus an extension would exceed the file name limit.
const MAX_FILE_STEM_CHARS: usize = 200;
/// The advance width of an 11-pixel monospaced font, rounded up.
const CHAR_WIDTH_PX: usize = 7;
/// The total horizontal padding around a label.
const PADDING_PX: usize = 14;

#[derive(Template)]
#[template(path = "page.html", config = "src/directory/askama.toml")]
struct DirectoryPageTemplate<'a> {
    directory: &'a ProviderDirectory,
    /// Each provider, with its base64-encoded badge image if it has one.
    rows: Vec<(&'a DirectoryProvider, Option<String>)>,
}

#[derive(Template)]
#[template(path = "badge.svg", config = "src/directory/askama.toml", escape = "html")]
struct BadgeSvgTemplate<'a> {
    badge: &'a ProviderBadge,
    /// The signed badge as base64-encoded JSON.
    record: String,
    /// The left label, which is the host name.
    left: String,
    /// The right label, which is the score.
    right: String,
    left_px: usize,
    right_px: usize,
}

/// Returns the HTML page for `directory`. `badges` is either empty or in the order of its providers.
pub fn render_directory_page(directory: &ProviderDirectory, badges: &[ProviderBadge]) -> String {
    let mut images = badges.iter().map(|badge| BASE64_STANDARD.encode(render_badge_svg(badge)));
    let rows = directory.providers.iter().map(|provider| (provider, images.next())).collect();
    DirectoryPageTemplate { directory, rows }.to_string()
}

/// Returns the SVG image of `badge`. Verification renders it again and compares, so the output is part of the badge
/// format.
pub fn render_badge_svg(badge: &ProviderBadge) -> String {
    let DirectoryProvider { domain, testnet, score, .. } = &badge.provider;
    let left = domain.to_string();
    let right = format!("{}RouteScore {score}", if *testnet { "testnet " } else { "" });
    let [left_px, right_px] = [&left, &right].map(|text| text.len() * CHAR_WIDTH_PX + PADDING_PX);
    let record = BASE64_STANDARD.encode(serde_json::json!(badge).to_string());
    BadgeSvgTemplate { badge, record, left, right, left_px, right_px }.to_string()
}

/// Returns the JSON record that is embedded in `svg`.
pub(super) fn extract_badge_record(svg: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(svg.split_once(RECORD_START_TAG)?.1.split_once('<')?.0).ok()
}

impl DirectoryProvider {
    /// Returns the name of the provider's badge files without an extension. A truncated name gets a hash suffix.
    pub fn file_stem(&self) -> String {
        let name = self.domain.to_string().replace(':', "_");
        let mut stem = truncate_chars(&name, MAX_FILE_STEM_CHARS).to_owned();
        if stem.len() < name.len() {
            stem += &format!("~{:.8}", alloy_primitives::hex::encode(alloy_primitives::keccak256(&name)));
        }
        stem + if self.testnet { "~testnet" } else { "" }
    }

    /// Formats the lower bound on the volume for display.
    pub fn format_volume(&self) -> String {
        match self.volume_usd_at_least {
            Usd::ZERO => "under 0.01".into(),
            lower_bound => format!("{}+", lower_bound.to_string().trim_end_matches(".00")),
        }
    }

    /// Formats the upper bound on the latency for display.
    pub fn format_latency(&self) -> String {
        match self.median_latency_ms_at_most {
            None => "-".into(),
            Some(millis) if millis % 1000 == 0 => format!("≤ {} s", millis / 1000),
            Some(millis) => format!("≤ {millis} ms"),
        }
    }

    /// Returns the colour for the score under the default thresholds. Testnet badges are always grey.
    fn get_badge_color(&self) -> &'static str {
        match f64::from(self.score) {
            _ if self.testnet => "#59636e",
            80.0.. => "#1a7f37",
            60.0.. => "#0b62c4",
            35.0.. => "#9a6700",
            _ => "#cf222e",
        }
    }
}
