// Requests to the console's server.

const REQUEST_TIMEOUT_MS = 4000;

/** An error response, whose message is written for the operator. */
export class ResponseError extends Error {}

/** Return the JSON body of `GET path?query`. Throw `ResponseError` if the server rejects the request. */
export async function fetchJson(path, query = {}, timeoutMs = REQUEST_TIMEOUT_MS) {
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(timeoutMs) });
  if (!response.ok) throw new ResponseError(await response.text());
  return response.json();
}
