// The dashboard's inline SVG icons.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** The path data of each icon, on a 24 by 24 grid. There is one for each page and one for each tone. */
const ICON_PATHS = {
  overview: "M4 13h6V4H4zm10 7h6v-9h-6zM4 20h6v-3H4zM14 7h6V4h-6z",
  activity: "M3 12h4l3-8 4 16 3-8h4",
  approvals: "M4 13l3-8h10l3 8v6H4zm0 0h5l1 2h4l1-2h5",
  payments: "M3 6h18v12H3zm0 4h18M7 14.5h3",
  undelivered: "M12 4l9 16H3zm0 6v4m0 3v.01",
  scores: "M4.5 18a9 9 0 1 1 15 0M12 14l4-5",
  mandates: "M6 3h8l4 4v14H6zm3 14c2-5 2 1 6-1M9 9h3",
  policy: "M12 3l8 3v6c0 4.5-3 7.5-8 9-5-1.5-8-4.5-8-9V6z",
  plans: "M4 6l1.5 1.5L8 5m4 1h8M4 12l1.5 1.5L8 11m4 1h8M5 18h2m5 0h8",
  success: "M6 12.5l4 4 8-9",
  warning: "M12 7v6l3.5 2M21 12a9 9 0 1 1-18 0 9 9 0 0 1 18 0",
  error: "M7 7l10 10M17 7L7 17",
  info: "M12 11v6m0-10v.01",
  neutral: "M7 12h10",
  pause: "M9 6v12M15 6v12",
  resume: "M8 5l11 7-11 7z",
  theme: "M12 3a9 9 0 1 0 9 9 7 7 0 0 1-9-9",
  signOut: "M10 4H5v16h5m5-12 4 4-4 4m4-4H9",
};

/** @typedef {keyof typeof ICON_PATHS} IconName */

/**
 * Renders a decorative icon, which is hidden from screen readers.
 * @param {IconName} name
 * @returns {Element}
 */
export function renderIcon(name) {
  const path = document.createElementNS(SVG_NAMESPACE, "path");
  path.setAttribute("d", ICON_PATHS[name]);

  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.append(path);
  return svg;
}
