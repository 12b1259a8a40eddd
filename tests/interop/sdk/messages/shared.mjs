// Constants and types that the buyers and the sellers share.
export const NETWORK = "eip155:84532";
export const V1_NETWORK = "base-sepolia";
export const RECIPIENT = "0x1111111111111111111111111111111111111111";
export const SELLER_URL = "https://seller.test";
export const FAILURE_TEXT = JSON.stringify({ code: "forecast_failed" });

/** @typedef {(city: string) => string | undefined} GetForecast Returns undefined on failure. */
/** @typedef {(city: string) => Promise<{isPaid: boolean, text: string}>} BuyForecast */
/**
 * @typedef {{
 *   facilitatorUrl: string,
 *   resourceServer: import("@x402/core/server").x402ResourceServer,
 *   accepts: import("@x402/core/types").PaymentRequirements[],
 *   getForecast: GetForecast,
 * }} SellerOptions
 */
