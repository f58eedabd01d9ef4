// Text formatting.

export function formatSize(bytes) {
  const exponent = Math.min(4, Math.max(0, Math.floor(Math.log2(bytes) / 10)));
  const amount = bytes / 1024 ** exponent;
  return `${Number(amount.toFixed(amount < 100 ? 2 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][exponent]}`;
}

export function formatDuration(seconds) {
  if (seconds < 9.95) return `${Math.max(0, seconds).toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/** Join the truthy `parts` with a separator. */
export const joinParts = (...parts) => parts.filter(Boolean).join(" · ");

export const formatCount = (count) => count?.toLocaleString() ?? "";

export const formatRate = (rate) => rate?.toFixed(rate < 100 ? 1 : 0) ?? "";

/** Return the display name and the aliases of a catalog entry. */
export const formatModelNames = ({ id, name, aliases }) =>
  joinParts(name !== id && name, aliases.length && `alias ${aliases.join(", ")}`);
