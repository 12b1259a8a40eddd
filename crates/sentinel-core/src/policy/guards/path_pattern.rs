//! Lists of path patterns. Matching is done per path segment, so loading a policy compiles no regular expression.

use std::path::{Component, Path};

use glob::{MatchOptions, Pattern};
use sentinel_util::text::quote_untrusted;
use serde::Deserialize;

/// The limit on `**` in a pattern, since each one multiplies the cost of matching.
const MAX_RECURSIVE_WILDCARDS: usize = 3;

/// A path pattern that cannot be parsed.
#[derive(Debug, thiserror::Error)]
#[error("{} is not a path pattern: {reason}", quote_untrusted(pattern))]
pub struct InvalidPathPattern {
    pattern: String,
    reason: &'static str,
}

/// The base directories of relative patterns, with symbolic links resolved.
#[derive(Clone, Copy)]
pub struct PathAnchors<'a> {
    /// The base of patterns such as `./a` and `a/b`.
    pub project_root: &'a Path,
    /// The base of patterns that start with `~`.
    pub user_home: &'a Path,
}

/// An ordered list of patterns. As in `.gitignore`, a pattern also matches everything below a matching directory, and
/// the last matching pattern takes precedence.
#[derive(Debug, PartialEq, Deserialize)]
pub struct PathPatternSet(Vec<PathPattern>);

#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct PathPattern {
    text: String,
    is_negated: bool,
    anchor: PathAnchorKind,
    segments: Vec<Pattern>,
}

#[derive(Debug, PartialEq)]
enum PathAnchorKind {
    Root,
    UserHome,
    Project,
    /// Any directory, inside or outside the project.
    Anywhere,
}

impl PathPatternSet {
    /// Returns copies of the patterns as written.
    pub fn patterns(&self) -> Vec<String> {
        self.0.iter().map(|pattern| pattern.text.clone()).collect()
    }

    /// Parses `texts`, and fails at the first invalid pattern.
    pub fn from_patterns<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self, InvalidPathPattern> {
        texts.into_iter().map(|text| text.to_owned().try_into()).collect::<Result<_, _>>().map(Self)
    }

    /// Iterates over the patterns as written.
    pub fn iter_patterns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|pattern| pattern.text.as_str())
    }

    /// Returns the pattern that restricts `path`. Matching is case-insensitive, because some file systems are.
    pub fn find_restricting_pattern(&self, path: &Path, anchors: PathAnchors) -> Option<&str> {
        self.find_last_match(|pattern| pattern.matches_path(path, anchors, false))
    }

    /// Returns whether a pattern allows `path`, case-sensitively. An unanchored pattern allows only paths under
    /// `scope_directory`.
    pub fn allows_path(&self, path: &Path, anchors: PathAnchors, scope_directory: &Path) -> bool {
        let is_in_scope =
            |pattern: &PathPattern| pattern.anchor != PathAnchorKind::Anywhere || path.starts_with(scope_directory);
        self.find_last_match(|pattern| is_in_scope(pattern) && pattern.matches_path(path, anchors, true)).is_some()
    }

    /// Returns the first anchored, non-negated pattern that names a path under `directory`.
    pub fn find_pattern_under(&self, directory: &Path, anchors: PathAnchors) -> Option<&str> {
        let is_below = |pattern: &&PathPattern| {
            if pattern.anchor == PathAnchorKind::Anywhere {
                return false;
            }
            let Some(base) = pattern.get_base_directory(anchors) else { return false };
            pattern.segments.iter().fold(base.to_owned(), |path, name| path.join(name.as_str())).starts_with(directory)
        };
        self.0.iter().filter(|pattern| !pattern.is_negated).find(is_below).map(|pattern| pattern.text.as_str())
    }

    /// Returns a glob for each pattern that is anchored at the root or the user's home. A pattern with a `**` before
    /// its last segment could match anywhere, and is omitted.
    pub fn list_absolute_globs(&self, anchors: PathAnchors) -> Vec<String> {
        let to_glob = |pattern: &PathPattern| {
            let segments: Vec<_> = pattern.segments.iter().map(Pattern::as_str).collect();
            let segments = segments.trim_suffix(&["**"]);
            let base = Pattern::escape(pattern.get_base_directory(anchors)?.to_str()?);
            (!segments.contains(&"**")).then(|| format!("{}/{}", base.trim_end_matches('/'), segments.join("/")))
        };
        let is_absolute =
            |pattern: &&PathPattern| matches!(pattern.anchor, PathAnchorKind::Root | PathAnchorKind::UserHome);
        self.0.iter().filter(|pattern| !pattern.is_negated).filter(is_absolute).filter_map(to_glob).collect()
    }

    /// Returns the last pattern that satisfies `is_match`, or `None` if that pattern is negated.
    fn find_last_match(&self, is_match: impl Fn(&PathPattern) -> bool) -> Option<&str> {
        let last = self.0.iter().rfind(|pattern| is_match(pattern));
        last.filter(|pattern| !pattern.is_negated).map(|pattern| pattern.text.as_str())
    }
}

impl PathPattern {
    fn get_base_directory<'a>(&self, anchors: PathAnchors<'a>) -> Option<&'a Path> {
        let base = match self.anchor {
            PathAnchorKind::Root | PathAnchorKind::Anywhere => Path::new("/"),
            PathAnchorKind::UserHome => anchors.user_home,
            PathAnchorKind::Project => anchors.project_root,
        };
        base.is_absolute().then_some(base)
    }

    fn matches_path(&self, path: &Path, anchors: PathAnchors, case_sensitive: bool) -> bool {
        // An unanchored pattern must not match the directories above the project root.
        let project_relative_path = match self.anchor {
            PathAnchorKind::Anywhere => path.strip_prefix(anchors.project_root).ok(),
            _ => None,
        };
        let Some(rest) = project_relative_path.or_else(|| path.strip_prefix(self.get_base_directory(anchors)?).ok())
        else {
            return false;
        };
        let segments: Vec<_> = rest.components().map(Component::as_os_str).map(|name| name.to_string_lossy()).collect();
        let max_skipped = if self.anchor == PathAnchorKind::Anywhere { segments.len() } else { 0 };
        let options = MatchOptions { case_sensitive, ..MatchOptions::new() };
        (0..=max_skipped).any(|skipped| matches_segment_prefix(&self.segments, &segments[skipped..], options))
    }
}

/// Returns whether `patterns` match a prefix of `segments`.
fn matches_segment_prefix(patterns: &[Pattern], segments: &[impl AsRef<str>], options: MatchOptions) -> bool {
    match patterns.split_first() {
        None => true,
        Some((first, rest)) if first.as_str() == "**" => {
            (0..=segments.len()).any(|skipped| matches_segment_prefix(rest, &segments[skipped..], options))
        }
        Some((first, rest)) => {
            segments.first().is_some_and(|name| first.matches_with(name.as_ref(), options))
                && matches_segment_prefix(rest, &segments[1..], options)
        }
    }
}

impl TryFrom<String> for PathPattern {
    type Error = InvalidPathPattern;

    fn try_from(text: String) -> Result<Self, InvalidPathPattern> {
        let build_error = |reason| InvalidPathPattern { pattern: text.clone(), reason };
        let is_negated = text.trim().starts_with('!');
        let body = text.trim().strip_prefix('!').unwrap_or(text.trim());
        let (anchor, rest) = match body.split_once('/') {
            _ if body.is_empty() => return Err(build_error("it is empty")),
            _ if body.contains(['{', '\\']) => {
                return Err(build_error("braces and backslashes are not supported; use / as the separator"));
            }
            _ if body.starts_with('$') => {
                return Err(build_error("variables are not expanded; ~/ is the home directory"));
            }
            _ if body.matches("**").count() > MAX_RECURSIVE_WILDCARDS => return Err(build_error("it has too many **")),
            _ if body.split('/').any(|name| name == "..") => {
                return Err(build_error(".. is not supported; use an absolute path"));
            }
            None if body == "~" => (PathAnchorKind::UserHome, ""),
            None if body == "." => (PathAnchorKind::Project, ""),
            Some(("", rest)) => (PathAnchorKind::Root, rest),
            Some(("~", rest)) => (PathAnchorKind::UserHome, rest),
            Some(("**", rest)) => (PathAnchorKind::Anywhere, rest),
            Some((name, "")) if name != "." => (PathAnchorKind::Anywhere, body),
            Some(_) => (PathAnchorKind::Project, body),
            None => (PathAnchorKind::Anywhere, body),
        };
        let segments = rest.split('/').filter(|name| !["", "."].contains(name)).map(Pattern::new);
        let segments = segments.collect::<Result<_, _>>().map_err(|error| build_error(error.msg))?;
        Ok(Self { text, is_negated, anchor, segments })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_anchors() -> PathAnchors<'static> {
        PathAnchors { project_root: Path::new("/h/p"), user_home: Path::new("/h") }
    }

    #[test]
    fn patterns_match_relative_to_their_anchor() {
        for (patterns, matching_paths, other_paths) in [
            (".env", "/h/p/.env /h/p/a/.ENV /x/.env /h/p/.env/x", "/h/p/.envrc /h/p/a.env"),
            (".env.* !.env.example", "/h/p/.env.local", "/h/p/.env.example"),
            ("src/**", "/h/p/src /h/p/src/a/b", "/h/p/a/src/b /h/src/a"),
            ("**/keys/*.json", "/h/p/keys/a.json /x/y/keys/a.json", "/h/p/keys/b/a.json"),
            ("a/**/z", "/h/p/a/z /h/p/a/b/c/z", "/h/p/a/b"),
            ("~/.ssh", "/h/.ssh/config", "/h/p/.ssh"),
            ("/proc/*/environ", "/proc/1/environ", "/proc/1/status"),
            ("./README.md", "/h/p/README.md", "/h/p/a/README.md"),
            ("p", "/x/p/a", "/h/p/a"),
        ] {
            let set = PathPatternSet::from_patterns(patterns.split(' ')).unwrap();
            let is_restricted = |path: &str| set.find_restricting_pattern(Path::new(path), build_anchors()).is_some();
            assert!(
                matching_paths.split(' ').all(is_restricted) && !other_paths.split(' ').any(is_restricted),
                "{patterns}"
            );
        }
    }

    #[test]
    fn unanchored_pattern_allows_nothing_outside_the_project() {
        let set = PathPatternSet::from_patterns(["README.md"]).unwrap();
        let is_allowed = |path: &str| set.allows_path(Path::new(path), build_anchors(), build_anchors().project_root);
        assert_eq!(["/h/p/a/README.md", "/h/README.md", "/h/p/readme.md"].map(is_allowed), [true, false, false]);
    }

    #[test]
    fn rejects_patterns_that_cannot_match() {
        for text in ["", "!", "*.{pem,key}", "src\\a", "../a", "$HOME/a", "a**", "[a"] {
            assert!(PathPatternSet::from_patterns([text]).is_err(), "{text}");
        }
    }
}
