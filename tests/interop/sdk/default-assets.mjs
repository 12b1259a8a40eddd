// Prints the asset tables of the installed JavaScript SDKs as one JSON object.
import { CHAIN_CONFIGS } from "@circle-fin/x402-batching/client";
import * as evm from "@x402/evm";
import { EVM_NETWORK_CHAIN_ID_MAP } from "@x402/evm/v1";
import * as svm from "@x402/svm";

const gateways = Object.values(CHAIN_CONFIGS).map(({ chain, usdc, gatewayWallet }) => ({
  network: `eip155:${chain.id}`,
  asset: usdc,
  wallet: gatewayWallet,
  testnet: chain.testnet === true,
}));
const assets = { ...evm.DEFAULT_ASSETS, ...svm.DEFAULT_ASSETS };
console.log(JSON.stringify({ assets, gateways, v1_chain_ids: EVM_NETWORK_CHAIN_ID_MAP }));
