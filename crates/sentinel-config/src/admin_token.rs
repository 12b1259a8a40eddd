//! Installs an admin token that the owner supplies in the environment of `sentinel proxy` or `sentinel init`.
//!
//! Any process can set a variable, so the token is installed only if the home has none yet, or if the caller also
//! presents the current token.

use std::{env, io, ops::RangeInclusive, path::PathBuf};

use crate::{
    ConfigError,
    home::{self, HomeDirectory},
    read_text,
};

/// The environment variable in which a caller presents the current admin token.
pub const ADMIN_TOKEN_VARIABLE: &str = "SENTINEL_ADMIN_TOKEN";
const NEW_TOKEN_VARIABLE: &str = "SENTINEL_SET_ADMIN_TOKEN";
const NEW_TOKEN_FILE_VARIABLE: &str = "SENTINEL_SET_ADMIN_TOKEN_FILE";
const TOKEN_LENGTH_RANGE: RangeInclusive<usize> = 16..=256;

/// An error from [`install_token_from_environment`].
#[derive(Debug, thiserror::Error)]
pub enum AdminTokenError {
    /// Both the token variable and the token file variable are set.
    #[error("set only one of {NEW_TOKEN_VARIABLE} and {NEW_TOKEN_FILE_VARIABLE}")]
    ConflictingVariables,
    /// The token from the named variable has an invalid length or character.
    #[error(
        "{0}: a token is {min} to {max} ASCII characters with no spaces; `openssl rand -hex 24` makes one",
        min = TOKEN_LENGTH_RANGE.start(),
        max = TOKEN_LENGTH_RANGE.end()
    )]
    InvalidToken(&'static str),
    /// The named variable would replace the home's token, and the caller did not present that token.
    #[error("{0}: this home has another admin token. To replace it, give that one in {ADMIN_TOKEN_VARIABLE} as well")]
    CurrentTokenRequired(&'static str),
    /// The file that holds the new token cannot be read.
    #[error("cannot read {}", .0.display())]
    ReadTokenFile(PathBuf, #[source] io::Error),
    /// A file in the home cannot be read or written.
    #[error(transparent)]
    Config(#[from] ConfigError),
}

/// Stores the token from `SENTINEL_SET_ADMIN_TOKEN` or `SENTINEL_SET_ADMIN_TOKEN_FILE` in `home`.
///
/// Does nothing if neither variable is set.
pub fn install_token_from_environment(home: &HomeDirectory) -> Result<(), AdminTokenError> {
    let (variable, text) = match (env::var_os(NEW_TOKEN_VARIABLE), get_new_token_file()) {
        (None, None) => return Ok(()),
        (Some(token), None) => (NEW_TOKEN_VARIABLE, token.to_string_lossy().into_owned()),
        (None, Some(path)) => {
            let text = read_text(&path).map_err(|error| AdminTokenError::ReadTokenFile(path, error))?;
            (NEW_TOKEN_FILE_VARIABLE, text)
        }
        (Some(_), Some(_)) => return Err(AdminTokenError::ConflictingVariables),
    };
    let new_token = text.trim();
    if !TOKEN_LENGTH_RANGE.contains(&new_token.len()) || !new_token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(AdminTokenError::InvalidToken(variable));
    }

    home.create_directory()?;
    let token_path = home.admin_token_path();
    let contents = format!("{new_token}\n");
    if !token_path.exists() {
        home::create_if_absent(&token_path, contents.as_bytes(), home::PRIVATE_FILE_MODE)?;
    }
    let current_token = home.read_admin_token()?;
    if current_token.matches(new_token.as_bytes()) {
        return Ok(());
    }

    let is_authorized =
        env::var(ADMIN_TOKEN_VARIABLE).is_ok_and(|token| current_token.matches(token.trim().as_bytes()));
    if !is_authorized {
        return Err(AdminTokenError::CurrentTokenRequired(variable));
    }
    Ok(home::overwrite_in_place(&token_path, contents.as_bytes())?)
}

/// Returns the path in `SENTINEL_SET_ADMIN_TOKEN_FILE`, if that variable is set.
pub fn get_new_token_file() -> Option<PathBuf> {
    env::var_os(NEW_TOKEN_FILE_VARIABLE).map(PathBuf::from)
}
