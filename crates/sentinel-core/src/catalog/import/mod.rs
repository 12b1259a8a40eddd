//! Parses the owner's service list. JSON is a subset of YAML, so one parser handles both and preserves exact digits and
//! line numbers.

#[cfg(test)]
mod tests;

use std::{collections::HashMap, fmt::Display};

use sentinel_util::text::{append_likely_cause, escape_unprintable, quote_untrusted, truncate_chars};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_saphyr::{MessageFormatter, Spanned, UserMessageFormatter};

use super::{
    CatalogService, CatalogSource, MAX_DESCRIPTION_CHARS, MAX_NAME_CHARS, MAX_PRICE, ServiceCategory, ServiceUrl,
    parse_media_type, sanitize_line,
};
use crate::{
    asset::{AssetRegistry, to_caip2},
    host::{Host, HostPattern, HostPort, HostSet},
    money::Usd,
};

/// The length limit of a parser message, which may quote a key of any length.
const MAX_MESSAGE_CHARS: usize = 240;

/// The first error in a service list.
#[derive(Debug, PartialEq, Eq)]
pub struct CatalogImportError {
    /// The one-based line number.
    pub line: u64,
    /// The description, which is safe to print.
    pub message: String,
}

#[derive(Deserialize)]
struct CatalogImportFile<T> {
    services: Vec<Spanned<T>>,
}

/// A field's source text with its location. Values stay text so that no price is converted to a float.
type CatalogImportField = Option<Spanned<String>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct CatalogImportEntry {
    name: CatalogImportField,
    category: CatalogImportField,
    domain: CatalogImportField,
    endpoint: CatalogImportField,
    #[serde(rename = "priceUSDC")]
    price: CatalogImportField,
    network: CatalogImportField,
    mime_type: CatalogImportField,
    description: CatalogImportField,
}

/// Parses the services in `text`. Identical entries are merged, and conflicting entries for one URL are an error.
pub fn parse_services(text: &str, assets: &AssetRegistry) -> Result<Vec<CatalogService>, CatalogImportError> {
    let entries = parse_entries::<CatalogImportEntry>(text).map_err(|error| add_entry_context(error, text))?;
    let mut services = Vec::<CatalogService>::new();
    let mut first_occurrences = HashMap::new();
    for (number, Spanned { value: entry, referenced, .. }) in (1..).zip(entries) {
        let line = referenced.line();
        let name = entry.name.as_ref().map(|name| format!(" ({})", quote_untrusted(&name.value))).unwrap_or_default();
        let add_service_label = |CatalogImportError { line, message }| CatalogImportError {
            line,
            message: format!("service {number}{name}: {message}"),
        };
        let service = entry.to_service(line, assets).map_err(add_service_label)?;
        let (index, first_line) = *first_occurrences.entry(service.url.clone()).or_insert((services.len(), line));
        match services.get(index) {
            None => services.push(service),
            Some(first) if *first == service => {}
            Some(_) => {
                let message =
                    format!("line {first_line} has a conflicting entry for {}; keep one of them", service.url);
                return Err(add_service_label(CatalogImportError { line, message }));
            }
        }
    }
    Ok(services)
}

fn parse_entries<T: DeserializeOwned>(text: &str) -> Result<Vec<Spanned<T>>, CatalogImportError> {
    serde_saphyr::from_str::<CatalogImportFile<T>>(text).map(|file| file.services).map_err(|error| CatalogImportError {
        line: error.location().map_or(1, |location| location.line().max(1)),
        message: escape_unprintable(truncate_chars(
            &UserMessageFormatter.format_message(error.without_snippet()),
            MAX_MESSAGE_CHARS,
        )),
    })
}

/// Adds the number of the affected entry to a parser error, if the list in `text` can be parsed at all.
fn add_entry_context(CatalogImportError { line, message }: CatalogImportError, text: &str) -> CatalogImportError {
    let message_with_cause = append_likely_cause(&message, text, line as usize);
    let has_cause = message_with_cause != message && !text.trim().is_empty();
    let message = message_with_cause;
    let message = match parse_entries::<IgnoredAny>(text) {
        Ok(entries) => {
            // If several entries start on the line, the line number does not identify one.
            let preceding_entries = entries.iter().filter(|entry| entry.referenced.line() <= line);
            let same_line_count = preceding_entries.clone().filter(|entry| entry.referenced.line() == line).count();
            if same_line_count > 1 { message } else { format!("service {}: {message}", preceding_entries.count()) }
        }
        Err(_) if has_cause => message,
        Err(_) => format!("{message}; expected YAML or JSON with a list under `services`"),
    };
    CatalogImportError { line, message }
}

impl CatalogImportEntry {
    /// Validates the entry that starts at `line`.
    fn to_service(&self, line: u64, assets: &AssetRegistry) -> Result<CatalogService, CatalogImportError> {
        let domain = parse_field("domain", &self.domain, parse_domain)?;
        let endpoint = parse_field("endpoint", &self.endpoint, |text| parse_endpoint(text, domain.as_ref()))?;
        let Some(url) = endpoint.or(domain) else {
            return Err(CatalogImportError { line, message: "give its endpoint or its domain".into() });
        };
        let sanitize_field = |field: &CatalogImportField, max_chars| sanitize_line(&field.as_ref()?.value, max_chars);
        let mime_type = parse_field("mimeType", &self.mime_type, |text| {
            parse_media_type(text).ok_or_else(|| FieldError::MediaType(text.to_owned()))
        });
        Ok(CatalogService {
            name: sanitize_field(&self.name, MAX_NAME_CHARS).unwrap_or_else(|| url.host().to_string()),
            // Mandates are scoped by category, so a missing category is never inferred.
            category: parse_field("category", &self.category, str::parse)?.unwrap_or_else(ServiceCategory::general),
            source: CatalogSource::Import,
            price_usd: parse_field("priceUSDC", &self.price, parse_price)?,
            network: parse_field("network", &self.network, |text| parse_network(text, assets))?,
            mime_type: mime_type?,
            description: sanitize_field(&self.description, MAX_DESCRIPTION_CHARS),
            url,
        })
    }
}

/// Parses the field `key` with `parse`. A blank field counts as absent.
fn parse_field<T, E: Display>(
    key: &str,
    field: &CatalogImportField,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, CatalogImportError> {
    let Some(field) = field.as_ref().filter(|field| !field.value.trim().is_empty()) else { return Ok(None) };
    let build_error =
        |reason| CatalogImportError { line: field.referenced.line(), message: format!("{key}: {reason}") };
    parse(field.value.trim()).map(Some).map_err(build_error)
}

/// The reason that a field's value is invalid.
#[derive(Debug, thiserror::Error)]
enum FieldError {
    #[error("{0}")]
    Url(super::service_url::ServiceUrlError),
    #[error("expected a host name, such as api.example.com")]
    Domain,
    #[error("its host, {host}, is not within the domain {domain}")]
    OutsideDomain { host: Host, domain: Host },
    #[error(transparent)]
    Amount(#[from] <Usd as std::str::FromStr>::Err),
    #[error("{} is more than {MAX_PRICE} USD; a price is in dollars, not in atomic units", quote_untrusted(.0))]
    PriceTooHigh(String),
    #[error("{} is not a media type, such as application/json", quote_untrusted(.0))]
    MediaType(String),
    #[error("{} is not a network on which sentinel prices an asset, such as base or eip155:8453", quote_untrusted(.0))]
    Network(String),
}

/// Parses a URL, or a host with an optional port as its HTTPS root URL.
fn parse_domain(text: &str) -> Result<ServiceUrl, FieldError> {
    if text.contains("://") {
        return parse_url(text);
    }
    let endpoint = HostPort::parse(text, Some(443)).or(Err(FieldError::Domain))?;
    parse_url(&format!("https://{endpoint}/"))
}

/// Parses a URL that must be within `domain`, or a path relative to `domain`.
fn parse_endpoint(text: &str, domain: Option<&ServiceUrl>) -> Result<ServiceUrl, FieldError> {
    let Some(domain) = domain else { return parse_url(text) };
    let url = if text.starts_with('/') { parse_url(&format!("{}{text}", domain.origin()))? } else { parse_url(text)? };

    // Importing extends trust to the endpoint's host, so that host must be within the stated `domain`.
    let domain_hosts = HostSet::from(vec![HostPattern::HostAndSubdomains(domain.host().clone())]);
    if !domain_hosts.matches_host(url.host()) {
        return Err(FieldError::OutsideDomain { host: url.host().clone(), domain: domain.host().clone() });
    }
    Ok(url)
}

fn parse_url(text: &str) -> Result<ServiceUrl, FieldError> {
    text.parse().map_err(FieldError::Url)
}

/// Parses a price in dollars. A large number is never interpreted as atomic units.
fn parse_price(text: &str) -> Result<Usd, FieldError> {
    let price: Usd = expand_exponent(text).as_deref().unwrap_or(text).parse()?;
    if price > MAX_PRICE {
        return Err(FieldError::PriceTooHigh(text.to_owned()));
    }
    Ok(price)
}

/// Converts scientific notation such as `5e-05` to a plain decimal. Returns `None` for any other text.
fn expand_exponent(text: &str) -> Option<String> {
    let (mantissa, exponent) = text.split_once(['e', 'E'])?;
    let (integer_part, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [integer_part, fraction].concat();
    let exponent = exponent.parse::<i8>().ok()?;
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let zeros = "0".repeat(usize::from(exponent.unsigned_abs()) + 1);
    let mut padded = format!("{zeros}{digits}{zeros}");
    padded.insert((zeros.len() + integer_part.len()).checked_add_signed(exponent.into())?, '.');
    Some(padded)
}

/// Returns the CAIP-2 identifier of the network that `text` names, if `assets` has an asset on it.
fn parse_network(text: &str, assets: &AssetRegistry) -> Result<String, FieldError> {
    let name = text.to_lowercase().replace([' ', '_'], "-");
    let asset = assets.iter().find(|asset| asset.network.eq_ignore_ascii_case(to_caip2(&name)));
    asset.map(|asset| asset.network.clone()).ok_or_else(|| FieldError::Network(text.to_owned()))
}
