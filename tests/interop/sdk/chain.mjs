// A chain on loopback: anvil, with Token.sol at the address of Base Sepolia's USDC and a throwaway key to pay for gas.
import { readFileSync } from "node:fs";
import solc from "solc";
import { createTestClient, http, parseEther, publicActions, walletActions } from "viem";
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";
import { baseSepolia } from "viem/chains";
import { startAnvil } from "./anvil.mjs";

/** @type {string} */
export const url = await startAnvil(["--chain-id", "84532", "--slots-in-an-epoch", "1"]);

export const client = createTestClient({
  mode: "anvil",
  account: privateKeyToAccount(generatePrivateKey()),
  chain: { id: baseSepolia.id, name: "local", nativeCurrency: baseSepolia.nativeCurrency, rpcUrls: { default: { http: [url] } } },
  transport: http(url),
  pollingInterval: 50,
}).extend(publicActions).extend(walletActions);
await client.setBalance({ address: client.account.address, value: parseEther("1") });

/**
 * Compiles the Solidity file at `path`, which is relative to this directory. Returns its contracts by name.
 * @param {string} path
 * @returns {Record<string, {abi: import("viem").Abi, evm: {deployedBytecode: {object: string}}}>}
 */
export function compileContracts(path) {
  /** @param {string} sourcePath */
  const readSource = (sourcePath) => readFileSync(new URL(sourcePath, import.meta.url), "utf8");
  const outputSelection = { [path]: { "*": ["abi", "evm.deployedBytecode.object"] } };
  // The shortest optimizer sequence avoids "stack too deep" and keeps the compilation fast.
  const optimizer = { enabled: true, details: { yulDetails: { optimizerSteps: "u" } } };
  const input = {
    language: "Solidity",
    sources: { [path]: { content: readSource(path) } },
    settings: { viaIR: true, optimizer, outputSelection },
  };
  const output = solc.compile(JSON.stringify(input), { import: (imported) => ({ contents: readSource(imported) }) });
  const { contracts, errors } = JSON.parse(output);
  if (!contracts) throw new Error(JSON.stringify(errors));
  return contracts[path];
}

/**
 * Sets a compiled `contract` as the code at `address`.
 * @param {ReturnType<typeof compileContracts>[string]} contract
 * @param {`0x${string}`} address
 * @returns {Promise<{address: `0x${string}`, abi: import("viem").Abi}>}
 */
export async function installContract(contract, address) {
  await client.setCode({ address, bytecode: `0x${contract.evm.deployedBytecode.object}` });
  return { address, abi: contract.abi };
}

const { Token } = compileContracts("Token.sol");
export const token = await installContract(Token, "0x036CbD53842c5426634e7929541eC2318f3dCF7e");
