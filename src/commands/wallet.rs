//! `sentinel wallet`: creates, imports and shows the key with which sentinel signs payments.

use std::{env, io, path::PathBuf};

use anyhow::{Context as _, Result, anyhow, ensure};
use sentinel_config::{
    keys, read_text_from,
    wallet_store::{KeystorePassword, PasswordSource, StoredKey, generate_evm_secret, store_evm_key, store_solana_key},
};
use sentinel_core::policy::SecretString;
use sentinel_util::random;
use serde_json::{Value, json};

use crate::cli::{
    context::CommandContext,
    input::read_file,
    output::{escape_path, join_escaped_lines},
};

const PASSWORD_VARIABLE: &str = "SENTINEL_WALLET_PASSWORD";

#[derive(clap::Args)]
pub(crate) struct WalletArgs {
    #[command(subcommand)]
    command: WalletCommand,
}

#[derive(clap::Subcommand)]
enum WalletCommand {
    /// Create a key in the home directory
    New(KeyStorageArgs),
    /// Store a private key, read from standard input, in the home directory
    Import(KeyStorageArgs),
    /// Print the address of the key that the policy names
    Address {
        /// Print the Solana address, if the wallet has an EVM key too
        #[arg(long)]
        solana: bool,
    },
}

#[derive(clap::Args)]
struct KeyStorageArgs {
    /// A file with the key's encryption password [or set SENTINEL_WALLET_PASSWORD]
    #[arg(long, value_name = "FILE", conflicts_with = "unencrypted")]
    password_file: Option<PathBuf>,
    /// Store the key in plaintext, readable only by your user
    #[arg(long)]
    unencrypted: bool,
    /// Use a Solana key (base58 or JSON) instead of an EVM key (hex), and store it unencrypted as solana-keygen does
    #[arg(long, conflicts_with = "password_file")]
    solana: bool,
}

pub(crate) fn run(context: &CommandContext, args: WalletArgs) -> Result<()> {
    match args.command {
        WalletCommand::New(storage) if storage.solana => save_solana_key(context, &random::generate_bytes()),
        WalletCommand::New(storage) => save_evm_key(context, &storage, generate_evm_secret()),
        WalletCommand::Import(storage) => import_key(context, &storage),
        WalletCommand::Address { solana } => print_address(context, solana),
    }
}

fn import_key(context: &CommandContext, storage: &KeyStorageArgs) -> Result<()> {
    let text = read_text_from(io::stdin()).context("cannot read the key from standard input")?;
    if storage.solana {
        return save_solana_key(context, &keys::parse_solana_seed(&text)?);
    }
    ensure!(keys::parse_solana_seed(&text).is_err(), "this is a Solana key; add --solana to import it");
    save_evm_key(context, storage, keys::parse_hex_secret(&text).map_err(|error| anyhow!(error))?)
}

fn print_address(context: &CommandContext, requires_solana: bool) -> Result<()> {
    let wallet =
        context.policy.load_config()?.wallet.context("the policy has no [wallet]; `sentinel wallet new` makes one")?;
    let evm_address = wallet.evm.as_ref().map(|key| key.address().to_string());
    let solana_address = wallet.solana.as_ref().map(|key| key.address().to_string());
    let address = if requires_solana {
        solana_address.clone().context("[wallet] has no Solana key; `sentinel wallet new --solana` makes one")?
    } else {
        wallet.get_primary_address()
    };
    let report = json!({ "address": address, "evm_address": evm_address, "solana_address": solana_address });
    context.print_report(&report, |_| address.clone())
}

fn save_evm_key(context: &CommandContext, storage: &KeyStorageArgs, secret: [u8; 32]) -> Result<()> {
    let password = if storage.unencrypted { None } else { Some(read_password(storage)?) };
    let key = store_evm_key(&context.home, secret, password.as_ref())?;
    context.print_report(&build_key_report(&key), |_| {
        format!(
            "The key of {} is in {}. Back it up before you fund it.\n\
             Wallet mode is off until the policy has:\n\n[wallet]\n{}",
            key.address,
            escape_path(&key.path),
            join_escaped_lines(key.policy_settings),
        )
    })
}

fn save_solana_key(context: &CommandContext, seed: &[u8; 32]) -> Result<()> {
    let key = store_solana_key(&context.home, seed)?;
    context.print_report(&build_key_report(&key), |_| {
        format!(
            "The key of {} is in {}, unencrypted, as solana-keygen stores it. Back it up before you fund it.\n\
             Add this line to the policy's [wallet] table, and a Solana node to [rpc]:\n\n{}",
            key.address,
            escape_path(&key.path),
            join_escaped_lines(key.policy_settings),
        )
    })
}

fn read_password(storage: &KeyStorageArgs) -> Result<KeystorePassword<'static>> {
    let (text, source) = match &storage.password_file {
        Some(path) => (read_file(path)?, PasswordSource::File(std::path::absolute(path)?)),
        None => (env::var(PASSWORD_VARIABLE).unwrap_or_default(), PasswordSource::Variable(PASSWORD_VARIABLE)),
    };
    ensure!(!text.trim().is_empty(), "give a password in --password-file or {PASSWORD_VARIABLE}, or add --unencrypted");
    Ok(KeystorePassword { value: SecretString::new(text.trim()), source })
}

fn build_key_report(key: &StoredKey) -> Value {
    let policy = format!("[wallet]\n{}", key.policy_settings.join("\n"));
    json!({ "address": key.address, "file": key.path.to_string_lossy(), "policy": policy })
}
