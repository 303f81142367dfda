// Calls the server, and asks for its key when it wants one.

export const byId = (id) => document.getElementById(id);

// What the tab remembers over a reload. A browser may refuse to store anything.
export const memory = {
  get(name) {
    try {
      return JSON.parse(sessionStorage.getItem(name));
    } catch {
      return null;
    }
  },
  set(name, value) {
    try {
      sessionStorage.setItem(name, JSON.stringify(value));
    } catch {
      // The page works without.
    }
  },
};

let key = memory.get("key");
let asking = null;

function askForKey() {
  const dialog = byId("key-dialog");
  asking ??= new Promise((resolve) => {
    byId("key-error").hidden = !key;
    dialog.onclose = () => asking && dialog.showModal(); // nothing works without it
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      memory.set("key", (key = byId("key").value.trim()));
      byId("key").value = "";
      asking = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

// A header holds bytes, and the server compares the key's UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export async function call(path, body, signal) {
  for (;;) {
    const sent = key;
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: {
        ...(body && { "Content-Type": "application/json" }),
        ...(sent && { Authorization: `Bearer ${asBytes(sent)}` }),
      },
      body: body && JSON.stringify(body),
      signal,
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const failure = await response.json().catch(() => null);
      throw new Error(failure?.error?.message ?? `The server answered ${response.status}.`);
    }
    if (sent === key) await askForKey();
  }
}

// The JSON of each server-sent event.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
