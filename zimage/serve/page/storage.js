// What outlasts a reload. Words go to localStorage at once, and files to IndexedDB.

export const loadText = (name) => JSON.parse(localStorage.getItem(name));
export const saveText = (name, value) => localStorage.setItem(name, JSON.stringify(value));

const settled = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});
const opening = indexedDB.open("zimage");
opening.onupgradeneeded = () => opening.result.createObjectStore("files");
const database = settled(opening);
const store = async (mode) => (await database).transaction("files", mode).objectStore("files");

// A private window may store no files, and the page works without.
export const loadFiles = () => store("readonly").then((files) => settled(files.get("form"))).catch(() => null);
export const saveFiles = (value) => store("readwrite").then((files) => settled(files.put(value, "form"))).catch(() => null);
