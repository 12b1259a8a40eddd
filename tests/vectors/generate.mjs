// Prints vectors.json: validly signed payments in forms that no capture covers, each with its expected decoding.
// The signatures come from the official SDKs and their libraries, with keys that are generated for each run.
//
//   npm install --legacy-peer-deps @x402/evm@2.29.0 @x402/svm@2.27.0 mppx@0.17.4 viem @solana/kit
//   node generate.mjs > vectors.json
import * as kit from "@solana/kit";
import { AuthCaptureEvmScheme } from "@x402/evm/auth-capture/client";
import { computeChannelId, signVoucher } from "@x402/evm/batch-settlement/client";
import { ExactEvmScheme } from "@x402/evm/exact/client";
import { Secp256k1 } from "ox";
import { SignatureEnvelope, TxEnvelopeTempo } from "ox/tempo";
import { encodeFunctionData, erc20Abi, keccak256, zeroAddress, zeroHash } from "viem";
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";

const vectors = [];
/**
 * Records an input with the fields that `payments decode` shows for it, or with its refusal.
 * @param {string} name
 * @param {object} input
 * @param {object} expected
 * @returns {number}
 */
const addVector = (name, input, expected) => vectors.push({ name, ...input, expect: expected });
/**
 * Returns the expectation of a refusal with `code` whose message contains `cause`.
 * @param {string} code
 * @param {string} cause
 * @returns {object}
 */
const expectRefusal = (code, cause) => ({ code, cause });
/**
 * Returns the expectation of a `payment_unsupported` refusal whose message contains `cause`.
 * @param {string} cause
 * @returns {object}
 */
const expectUnsupported = (cause) => expectRefusal("payment_unsupported", cause);

const USDC = "0x036CbD53842c5426634e7929541eC2318f3dCF7e";
const PERMIT2 = "0x000000000022D473030F116dDEE9F6B43aC78BA3";
const PAYEE = `0x${"1".repeat(40)}`;
const OTHER_ADDRESS = `0x${"2".repeat(40)}`;
const privateKey = generatePrivateKey();
const account = privateKeyToAccount(privateKey);
const secondAccount = privateKeyToAccount(generatePrivateKey());
const oneCentPayment = { amount_usd: "0.01", pay_to: PAYEE, payer: account.address, unpriced: null };
const network = "eip155:84532";
/**
 * Returns an offer of one cent in `scheme`.
 * @param {string} scheme
 * @param {object} [extra]
 * @returns {object}
 */
const buildOffer = (scheme, extra) => ({
  scheme, network, amount: "10000", asset: USDC, payTo: PAYEE, maxTimeoutSeconds: 300,
  extra: { name: "USDC", version: "2", ...extra },
});
/**
 * Returns the payment that the SDK client `Scheme` creates for the offer `accepted`.
 * @param {object} Scheme
 * @param {object} accepted
 * @returns {Promise<object>}
 */
const createPayment = async (Scheme, accepted) =>
  ({ ...(await new Scheme(account).createPaymentPayload(2, accepted)), accepted });

// x402 auth-capture payments.
const escrow = {
  captureAuthorizer: OTHER_ADDRESS, feeRecipient: OTHER_ADDRESS,
  captureDeadline: 1e9, refundDeadline: 2e9, minFeeBps: 0, maxFeeBps: 1,
};
for (const [name, extra, expected] of [
  ["by Permit2", { assetTransferMethod: "permit2", policy: OTHER_ADDRESS }, { ...oneCentPayment, method: "permit2" }],
  ["into the first escrow", { authCaptureEscrow: "0xBdEA0D1bcC5966192B070Fdf62aB4EF5b4420cff" }, oneCentPayment],
  ["that is all fee", { maxFeeBps: 10000 }, expectUnsupported("fee")],
]) {
  addVector(
    `auth-capture ${name}`,
    { x402: await createPayment(AuthCaptureEvmScheme, buildOffer("auth-capture", { ...escrow, ...extra })) },
    expected,
  );
}

// x402 batch-settlement payments.
for (const [name, type, payerAuthorizer, signer, expected] of [
  ["refund", "refund", account.address, account, { ...oneCentPayment, method: "refund" }],
  ["voucher by an authorizer", "voucher", secondAccount.address, secondAccount, oneCentPayment],
  ["voucher with no authorizer", "voucher", zeroAddress, account, oneCentPayment],
  [
    "voucher by a stranger",
    "voucher",
    account.address,
    secondAccount,
    expectRefusal("signature_mismatch", "signature"),
  ],
  ["claim", "claim", account.address, account, expectUnsupported("claim")],
]) {
  const channelConfig = {
    payer: account.address, payerAuthorizer, receiver: PAYEE, receiverAuthorizer: OTHER_ADDRESS,
    token: USDC, withdrawDelay: 900, salt: zeroHash,
  };
  const voucher = await signVoucher(signer, computeChannelId(channelConfig, network), "10000", network);
  const x402 = { x402Version: 2, accepted: buildOffer("batch-settlement"), payload: { type, channelConfig, voucher } };
  addVector(`batch ${name}`, { x402 }, expected);
}

/**
 * Returns the calldata of an ERC-20 function call.
 * @param {string} functionName
 * @param {...unknown} args
 * @returns {string}
 */
const encodeTokenCall = (functionName, ...args) => encodeFunctionData({ abi: erc20Abi, functionName, args });
/**
 * Returns a signed transaction that calls the token with `data`. `fields` overrides the default fields.
 * @param {string} data
 * @param {object} [fields]
 * @param {object} [signer]
 * @returns {Promise<string>}
 */
const signTokenTransaction = (data, fields, signer = account) =>
  signer.signTransaction({ chainId: 84532, to: USDC, gas: 70000n, maxFeePerGas: 10n ** 9n, data, ...fields });
const permit2Payment = await createPayment(ExactEvmScheme, buildOffer("exact", { assetTransferMethod: "permit2" }));
/**
 * Returns the Permit2 payment with `extension` added.
 * @param {string} extension
 * @param {object} info
 * @returns {object}
 */
const buildPaymentWithExtension = (extension, info) =>
  ({ x402: { ...permit2Payment, extensions: { [extension]: { info } } } });
const approveData = encodeTokenCall("approve", PERMIT2, 10000n);
const excessAllowance = {
  unpriced: `also lets Permit2 spend 10001 atomic units of ${account.address}'s USDC on ${network}`,
};
const highFee = { maxFeePerGas: 10n ** 15n };
for (const [name, transaction, expected = expectUnsupported("approval of this token")] of [
  ["of the price", signTokenTransaction(approveData), oneCentPayment],
  ["of more", signTokenTransaction(encodeTokenCall("approve", PERMIT2, 10001n)), excessAllowance],
  [
    "with a high fee",
    signTokenTransaction(approveData, highFee),
    { unpriced: "also carries an approval with an unusually high network fee" },
  ],
  ["that is a transfer", signTokenTransaction(encodeTokenCall("transfer", PERMIT2, 1n))],
  ["for another spender", signTokenTransaction(encodeTokenCall("approve", OTHER_ADDRESS, 1n))],
  ["of another token", signTokenTransaction(approveData, { to: OTHER_ADDRESS })],
  ["on another chain", signTokenTransaction(approveData, { chainId: 8453 })],
  ["with native value", signTokenTransaction(approveData, { value: 1n })],
  ["by another key", signTokenTransaction(approveData, {}, secondAccount)],
]) {
  addVector(
    `approval ${name}`,
    buildPaymentWithExtension("erc20ApprovalGasSponsoring", { signedTransaction: await transaction }),
    expected,
  );
}
for (const [name, signer, spender, value, expected] of [
  ["of more", account, PERMIT2, 10001n, excessAllowance],
  ["for another spender", account, OTHER_ADDRESS, 1n, expectUnsupported("not Permit2")],
  ["by another key", secondAccount, PERMIT2, 1n, expectRefusal("payment_ambiguous", "info.from")],
]) {
  const fields = ["owner address", "spender address", "value uint256", "nonce uint256", "deadline uint256"];
  const signature = await signer.signTypedData({
    domain: { name: "USDC", version: "2", chainId: 84532, verifyingContract: USDC },
    types: { Permit: fields.map((field) => ({ name: field.split(" ")[0], type: field.split(" ")[1] })) },
    primaryType: "Permit",
    message: { owner: signer.address, spender, value, nonce: 0n, deadline: 1n },
  });
  const info = { from: signer.address, spender, amount: `${value}`, nonce: "0", deadline: "1", signature };
  addVector(`permit ${name}`, buildPaymentWithExtension("eip2612GasSponsoring", info), expected);
}

/**
 * Returns the input of a vector for a JSON-RPC call.
 * @param {string} method
 * @param {...unknown} params
 * @returns {object}
 */
const buildRpcCall = (method, ...params) => ({ rpc: { method, params } });
/**
 * Returns the expected decoding of the unpriced transaction `id`.
 * @param {string} id
 * @returns {object}
 */
const expectUnpriced = (id) => ({
  scheme: "unpriced", amount_usd: "0.00", unpriced: `sends transaction ${id}, which sentinel cannot price`,
});
const transferData = encodeTokenCall("transfer", PAYEE, 10000n);
const legacyFields = { type: "legacy", maxFeePerGas: undefined, gasPrice: 1n };
const authorizationList = [await account.signAuthorization({ address: OTHER_ADDRESS, chainId: 84532, nonce: 1 })];
for (const [name, transaction, expected] of [
  [
    "transfer",
    signTokenTransaction(transferData),
    { ...oneCentPayment, protocol: "rpc", network, asset: USDC, valid_before: null },
  ],
  ["legacy transfer", signTokenTransaction(transferData, legacyFields), oneCentPayment],
  ["transfer for every chain", signTokenTransaction(transferData, { ...legacyFields, chainId: undefined })],
  ["transfer with native value", signTokenTransaction(transferData, { value: 1n })],
  ["transfer with a high fee", signTokenTransaction(transferData, highFee)],
  ["transfer with more data", signTokenTransaction(`${transferData}00`)],
  ["transfer of an unknown token", signTokenTransaction(transferData, { to: OTHER_ADDRESS })],
  ["transfer with a delegation", signTokenTransaction(transferData, { authorizationList })],
  ["approval", signTokenTransaction(approveData)],
]) {
  addVector(
    `rpc ${name}`,
    buildRpcCall("eth_sendRawTransaction", await transaction),
    expected ?? expectUnpriced(keccak256(await transaction)),
  );
}
addVector(
  "rpc private transfer",
  buildRpcCall("eth_sendPrivateTransaction", { tx: await signTokenTransaction(transferData) }),
  oneCentPayment,
);
addVector(
  "rpc bundle",
  buildRpcCall("eth_sendBundle", { txs: [await signTokenTransaction(transferData)] }),
  { scheme: "unpriced" },
);
addVector(
  "rpc user operation",
  buildRpcCall("eth_sendUserOperation", { callData: transferData }, OTHER_ADDRESS),
  { scheme: "unpriced" },
);

// MPP charges on Tempo.
const PATH_USD = "0x20c0000000000000000000000000000000000000";
const transferCall = { to: PATH_USD, data: transferData };
/**
 * Returns a signed Tempo transfer. `fields` overrides the default fields.
 * @param {object} fields
 * @param {object} [options]
 * @returns {string}
 */
function signTempoTransfer(fields, options) {
  const envelope = TxEnvelopeTempo.from({
    chainId: 42431, calls: [transferCall], gas: 100000n, maxFeePerGas: 10n ** 9n, validBefore: 1e9, ...fields,
  });
  const signature = Secp256k1.sign({ payload: TxEnvelopeTempo.getSignPayload(envelope), privateKey });
  return TxEnvelopeTempo.serialize(envelope, { signature: SignatureEnvelope.from(signature), ...options });
}
const sponsoredFields = { ...highFee, feePayerSignature: null };
for (const [name, signature, expected] of [
  ["with a fee token", signTempoTransfer({ feeToken: PATH_USD }), { ...oneCentPayment, valid_before: 1e9 }],
  ["with no deadline", signTempoTransfer({ validBefore: undefined }), { ...oneCentPayment, valid_before: null }],
  ["that is sponsored", signTempoTransfer(sponsoredFields), oneCentPayment],
  [
    "for a sponsor",
    signTempoTransfer({ ...sponsoredFields, feeToken: PATH_USD }, { format: "feePayer", sender: account.address }),
    oneCentPayment,
  ],
  ["with a high fee", signTempoTransfer(highFee), { unpriced: "also pays a network fee that may be above 0.01 USD" }],
  [
    "of two calls",
    signTempoTransfer({ calls: [transferCall, transferCall] }),
    expectUnsupported("single token transfer"),
  ],
  [
    "that approves",
    signTempoTransfer({ calls: [{ to: PATH_USD, data: approveData }] }),
    expectUnsupported("single token transfer"),
  ],
  ["on another chain", signTempoTransfer({ chainId: 8453 }), expectUnsupported("chain 8453")],
  ["of Ethereum's type", await signTokenTransaction(transferData), expectUnsupported("Tempo's own type")],
]) {
  const request = { amount: "10000", currency: PATH_USD, recipient: PAYEE, methodDetails: { chainId: 42431 } };
  const challenge = { id: "1", method: "tempo", intent: "charge", request };
  addVector(`tempo ${name}`, { mpp: { challenge, payload: { type: "transaction", signature } } }, expected);
}
addVector("rpc tempo transfer", buildRpcCall("eth_sendRawTransactionSync", signTempoTransfer({})), oneCentPayment);

// Solana transfers, payment channels and JSON-RPC calls.
const MINT = "4zMMC9srt5Ri5X14GAgXhaHii3GnPAEERYPJgZJDncDU";
const TOKEN_PROGRAM = "TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA";
const owner = await kit.generateKeyPairSigner();
const payee = await kit.generateKeyPairSigner();
const sponsor = await kit.generateKeyPairSigner();
/**
 * Returns the bytes of a Solana address.
 * @param {string} address
 * @returns {Uint8Array}
 */
const encodeAddress = (address) => kit.getAddressEncoder().encode(address);
/**
 * Returns the program-derived address for `seeds`.
 * @param {string} programAddress
 * @param {...unknown} seeds
 * @returns {Promise<string>}
 */
const deriveAddress = async (programAddress, ...seeds) =>
  (await kit.getProgramDerivedAddress({ programAddress, seeds }))[0];
/**
 * Returns the associated token account of the owner `address`.
 * @param {string} address
 * @returns {Promise<string>}
 */
const deriveTokenAccount = (address) =>
  deriveAddress("ATokenGPvbdGVxr1b2hvZbsiqW5xWH25efTNsLJA8knL", ...[address, TOKEN_PROGRAM, MINT].map(encodeAddress));
const source = await deriveTokenAccount(owner.address);
const destination = await deriveTokenAccount(payee.address);
/**
 * Returns `number` as eight little-endian bytes.
 * @param {number} number
 * @returns {Uint8Array}
 */
const encodeU64 = (number) => kit.getU64Encoder().encode(number);
/**
 * Returns a token program instruction with `owner` as its signing authority.
 * @param {Iterable<number>} data
 * @param {...string} accounts
 * @returns {object}
 */
const buildTokenInstruction = (data, ...accounts) => ({
  programAddress: TOKEN_PROGRAM,
  data: Uint8Array.from(data),
  accounts: [...accounts.map((address) => ({ address, role: 1 })), { address: owner.address, role: 2, signer: owner }],
});
const checkedTransfer = buildTokenInstruction([12, ...encodeU64(10000), 6], source, MINT, destination);
const uncheckedTransfer = buildTokenInstruction([3, ...encodeU64(10000)], source, destination);
const priorityFee = {
  programAddress: "ComputeBudget111111111111111111111111111111",
  data: Uint8Array.of(3, ...encodeU64(1e6)),
};
/**
 * Returns a transaction with every signature except the sponsor's.
 * @param {object} feePayer
 * @param {object[]} instructions
 * @param {object} [options]
 * @returns {Promise<object>}
 */
async function signSolanaTransaction(feePayer, instructions, options) {
  const { version = 0, tables } = options ?? {};
  let message = kit.setTransactionMessageFeePayer(feePayer.address, kit.createTransactionMessage({ version }));
  message = kit.setTransactionMessageLifetimeUsingBlockhash({ blockhash: MINT, lastValidBlockHeight: 1n }, message);
  message = kit.appendTransactionMessageInstructions(instructions, message);
  if (tables) message = kit.compressTransactionMessageUsingAddressLookupTables(message, tables);
  return kit.partiallySignTransactionMessageWithSigners(message);
}
const oneCentSolanaPayment = { ...oneCentPayment, asset: MINT, pay_to: payee.address, payer: owner.address };
const advanceNonce = { programAddress: "11111111111111111111111111111111", data: Uint8Array.of(4, 0, 0, 0) };
for (const [name, transaction, expected] of [
  [
    "in the legacy format",
    signSolanaTransaction(sponsor, [checkedTransfer], { version: "legacy" }),
    oneCentSolanaPayment,
  ],
  [
    "whose sponsor pays for priority",
    signSolanaTransaction(sponsor, [priorityFee, checkedTransfer]),
    oneCentSolanaPayment,
  ],
  ["whose payer pays the base fee", signSolanaTransaction(owner, [checkedTransfer]), oneCentSolanaPayment],
  [
    "whose payer pays for priority",
    signSolanaTransaction(owner, [priorityFee, checkedTransfer]),
    { unpriced: "also pays a priority fee of up to 1400000 lamports" },
  ],
  [
    "with two transfers",
    signSolanaTransaction(sponsor, [checkedTransfer, checkedTransfer]),
    expectUnsupported("second instruction"),
  ],
  [
    "with a durable nonce",
    signSolanaTransaction(sponsor, [advanceNonce, checkedTransfer]),
    expectUnsupported("second instruction"),
  ],
  [
    "with a lookup table",
    signSolanaTransaction(sponsor, [checkedTransfer], { tables: { [payee.address]: [destination] } }),
    expectUnsupported("lookup table"),
  ],
  [
    "that approves",
    signSolanaTransaction(sponsor, [buildTokenInstruction([13, ...encodeU64(10000), 6], source, MINT, destination)]),
    expectUnsupported(TOKEN_PROGRAM),
  ],
  [
    "of an unknown mint",
    signSolanaTransaction(sponsor, [buildTokenInstruction(checkedTransfer.data, source, payee.address, destination)]),
    expectRefusal("unknown_asset", source),
  ],
  ["that is unchecked", signSolanaTransaction(sponsor, [uncheckedTransfer]), expectUnsupported("TransferChecked")],
]) {
  const accepted = { scheme: "exact", network: "solana-devnet", amount: "10000", asset: MINT, payTo: payee.address };
  const payload = { transaction: kit.getBase64EncodedWireTransaction(await transaction) };
  addVector(`solana ${name}`, { x402: { x402Version: 2, accepted, payload } }, expected);
}
const CHANNEL_PROGRAM = "CHNLxYvVA28MJP9PrFuDXccuoGXAx7jBacfLEkahyGsX";
for (const [name, feePayer, bps, from, expected] of [
  ["that is sponsored", sponsor, 10000, source, oneCentSolanaPayment],
  ["whose payer pays the rent", owner, 10000, source, { unpriced: "also pays the rent of a channel in SOL" }],
  ["that pays its recipient a part", sponsor, 1, source, expectUnsupported("in full")],
  ["from another account", sponsor, 10000, destination, expectRefusal("payment_malformed", "accounts")],
]) {
  const parties = [owner.address, feePayer.address, MINT, payee.address];
  const seeds = ["channel", ...parties.map(encodeAddress), encodeU64(7), encodeU64(8)];
  const channel = await deriveAddress(CHANNEL_PROGRAM, ...seeds);
  const channelTokenAccount = await deriveTokenAccount(channel);
  const otherAccounts = [...parties.slice(1), channel, from, channelTokenAccount, ...Array(6).fill(TOKEN_PROGRAM)];
  const accounts = [
    { address: owner.address, role: 3, signer: owner },
    { address: feePayer.address, role: 3 },
    ...otherAccounts.map((address) => ({ address, role: 0 })),
  ];
  const recipients = [1, 0, 0, 0, ...encodeAddress(payee.address), ...kit.getU16Encoder().encode(bps)];
  const data = Uint8Array.of(1, ...encodeU64(7), ...encodeU64(10000), 9, 0, 0, 0, ...encodeU64(8), ...recipients);
  const transaction = await signSolanaTransaction(feePayer, [{ programAddress: CHANNEL_PROGRAM, accounts, data }]);
  const accepted = { scheme: "upto", network: "solana-devnet", asset: MINT };
  const payload = { openTransaction: kit.getBase64EncodedWireTransaction(transaction) };
  addVector(`solana channel ${name}`, { x402: { x402Version: 2, accepted, payload } }, expected);
}
for (const [name, instructions, isPriced] of [
  ["checked transfer", [checkedTransfer], true],
  ["transfer", [uncheckedTransfer], true],
  [
    "transfer from an account of unknown mint",
    [buildTokenInstruction(uncheckedTransfer.data, payee.address, destination)],
  ],
  ["transfer with a high fee", [priorityFee, checkedTransfer]],
  ["pair of transfers", [checkedTransfer, uncheckedTransfer]],
]) {
  const transaction = await signSolanaTransaction(owner, instructions);
  const expected = isPriced
    ? { ...oneCentSolanaPayment, pay_to: destination }
    : expectUnpriced(kit.getSignatureFromTransaction(transaction));
  const base58 = kit.getBase58Decoder().decode(kit.getTransactionEncoder().encode(transaction));
  const params = name === "transfer"
    ? [base58]
    : [kit.getBase64EncodedWireTransaction(transaction), { encoding: "base64" }];
  addVector(`rpc solana ${name}`, buildRpcCall("sendTransaction", ...params), expected);
}

console.log(`[\n${vectors.map((vector) => JSON.stringify(vector)).join(",\n")}\n]`);
