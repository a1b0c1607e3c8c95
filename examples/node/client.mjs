// The whole client: JSON over HTTP, with the server's token.
const server = process.env.SOONER_SERVER ?? "http://127.0.0.1:8710";

export async function call(path, body) {
  const response = await fetch(`${server}/v1/${path}`, {
    method: body === undefined ? "GET" : "POST",
    headers: { authorization: `Bearer ${process.env.SOONER_TOKEN}` },
    body: JSON.stringify(body),
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.message), { name: answer.error });
  return answer;
}
