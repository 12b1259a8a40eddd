//! Tests of the links between documentation pages.

use std::{fs, path::Path};

use regex::Regex;

use super::doc_examples::list_pages;

#[test]
fn every_relative_link_and_anchor_resolves() {
    let link_pattern = Regex::new(r"\]\(([^)#:]*)(?:#([^)]*))?\)").unwrap();
    let mut broken_links = Vec::new();
    let mut link_count = 0;

    for page in list_pages() {
        for captures in link_pattern.captures_iter(&read_prose(&page)) {
            let file = if captures[1].is_empty() { page.clone() } else { page.with_file_name(&captures[1]) };
            let has_anchor = |anchor: &str| {
                read_prose(&file).lines().filter_map(parse_heading_anchor).any(|heading| heading == anchor)
            };
            if !file.exists() || captures.get(2).is_some_and(|anchor| !has_anchor(anchor.as_str())) {
                broken_links.push(format!("{}: {}", page.display(), &captures[0]));
            }
            link_count += 1;
        }
    }

    assert!(link_count > 0, "no links were found");
    assert!(broken_links.is_empty(), "{broken_links:#?}");
}

#[test]
fn readme_links_to_every_page() {
    let readme = fs::read_to_string("README.md").unwrap();
    for page in list_pages().iter().filter(|page| page.starts_with("docs")) {
        assert!(readme.contains(&format!("]({})", page.display())), "{}", page.display());
    }
}

/// Reads `page` without its fenced code blocks.
fn read_prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("\n```").step_by(2).collect()
}

/// Returns the anchor that GitHub generates for `line`, or `None` if it is not a heading.
fn parse_heading_anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    Some(title.chars().filter(|character| character.is_alphanumeric() || "-_".contains(*character)).collect())
}
