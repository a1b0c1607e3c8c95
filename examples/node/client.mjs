// The whole client: JSON over HTTP, with the server's token.
const server = process.env.SOONER_SERVER ?? "http://127.0.0.1:8710";

export async function call(path, body) {
  const response = await fetch(`${server}/v1/${path}`, {
    method: body === undefined ? "GET" : "POST",
    headers: { authorization: `Bearer ${process.env.SOONER_TOKEN}` },
    body: JSON.stringify(body),
  });
  if (response.ok) return response.json();
  const { status, statusText } = response; // all that a proxy's own error page tells us
  const { error = "Error", message = statusText } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(message), { name: error, status });
}
