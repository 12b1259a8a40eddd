//! `sentinel attest prove`: extracts the inclusion proof of one item from a bundle.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use sentinel_core::{
    attest::{BundleItem, BundleItemKind},
    payment::external_receipt::normalize_id,
};
use sentinel_ledger::bundle::{build_proof, hash_file, hash_work_receipt, write_proof};
use serde_json::json;

use crate::cli::{
    context::CommandContext,
    output::{escape_path, print_line},
};

#[derive(clap::Args)]
pub(crate) struct ProveArgs {
    /// The bundle
    bundle: PathBuf,
    #[command(flatten)]
    selector: ItemSelector,
    /// Where to write the proof [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct ItemSelector {
    /// The payment with this id, as `sentinel payments list` shows it
    #[arg(long, value_name = "ID")]
    payment: Option<u64>,
    /// The receipt with this id, as `sentinel x402-receipt list` shows it
    #[arg(long, value_name = "ID")]
    x402_receipt: Option<String>,
    /// This work receipt
    #[arg(long, visible_alias = "receipt", value_name = "FILE")]
    work_receipt: Option<PathBuf>,
    /// This file
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
}

pub(super) fn run(context: &CommandContext, args: &ProveArgs) -> Result<()> {
    let proof = build_proof(&args.bundle, &args.selector.build_item()?)?;
    let Some(path) = &args.out else { return print_line(&serde_json::to_string_pretty(&proof)?) };
    write_proof(path, &proof)?;
    let report = json!({
        "path": path.to_string_lossy(),
        "index": proof.index,
        "item": proof.item,
        "bundle_hash": proof.header.compute_hash(),
    });
    context.print_report(&report, |_| {
        format!("Wrote {}, which proves item {} of {}.", escape_path(path), proof.index + 1, proof.header.item_count)
    })
}

impl ItemSelector {
    fn build_item(&self) -> Result<BundleItem> {
        match self {
            Self { payment: Some(id), .. } => Ok(BundleItem::new(BundleItemKind::Payment, id.to_string())),
            Self { x402_receipt: Some(id), .. } => {
                Ok(BundleItem::new(BundleItemKind::X402Receipt, normalize_id(id.trim())))
            }
            Self { work_receipt: Some(path), .. } => Ok(hash_work_receipt(path)?.item),
            Self { file, .. } => Ok(hash_file(file.as_deref().context("name the item to prove")?)?.item),
        }
    }
}
