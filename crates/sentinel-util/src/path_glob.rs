//! Matches whole relative paths against globs in which only `**` crosses a `/`.

use std::path::Path;

pub use globset::Error as PathGlobError;
use globset::{GlobBuilder, GlobMatcher};

/// A compiled glob.
#[derive(Clone, Debug)]
pub struct PathGlob(GlobMatcher);

/// The options for compiling a [`PathGlob`].
#[derive(Clone, Copy, Debug)]
pub struct PathGlobOptions {
    /// Whether the pattern must match from the start of the path. Otherwise it matches at any depth.
    pub is_anchored: bool,
    /// Whether letters match regardless of case.
    pub ignores_case: bool,
}

impl PathGlob {
    /// Compiles `pattern`. Fails if its syntax is invalid.
    pub fn compile(pattern: &str, options: PathGlobOptions) -> Result<Self, PathGlobError> {
        let prefix = if options.is_anchored { "" } else { "**/" };
        let glob = GlobBuilder::new(&format!("{prefix}{pattern}"))
            .case_insensitive(options.ignores_case)
            .literal_separator(true)
            .build()?;
        Ok(Self(glob.compile_matcher()))
    }

    /// Returns whether the glob matches `path`. The ancestors of `path` are not considered.
    pub fn is_match(&self, path: impl AsRef<Path>) -> bool {
        self.0.is_match(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANCHORED: PathGlobOptions = PathGlobOptions { is_anchored: true, ignores_case: false };
    const ANY_DEPTH: PathGlobOptions = PathGlobOptions { is_anchored: false, ..ANCHORED };
    const ANY_CASE: PathGlobOptions = PathGlobOptions { ignores_case: true, ..ANCHORED };

    #[test]
    fn matches_paths_according_to_options() {
        let cases = [
            ("*.rs", ANCHORED, "main.rs", true),
            ("*.rs", ANCHORED, "src/main.rs", false),
            ("*.rs", ANY_DEPTH, "main.rs", true),
            ("*.rs", ANY_DEPTH, "src/main.rs", true),
            ("src/*", ANCHORED, "src/cli/main.rs", false),
            ("src/**", ANCHORED, "src/cli/main.rs", true),
            ("src", ANCHORED, "src/main.rs", false),
            ("*.{rs,md}", ANCHORED, "README.md", true),
            ("*.rs", ANCHORED, "MAIN.RS", false),
            ("*.rs", ANY_CASE, "MAIN.RS", true),
        ];
        for (pattern, options, path, expected) in cases {
            let glob = PathGlob::compile(pattern, options).unwrap();
            assert_eq!(glob.is_match(path), expected, "{pattern} {options:?} {path}");
        }
    }

    #[test]
    fn rejects_unclosed_character_class() {
        assert!(PathGlob::compile("[a", ANCHORED).is_err());
    }
}
