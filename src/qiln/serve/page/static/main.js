// Joins the parts: the message box, the key, and what each button does.

import { fetchModels, setKey } from "./api.js";
import { Conversation, isActive } from "./conversation.js";
import { $, announce } from "./dom.js";
import { Picker } from "./picker.js";
import { Attachments, NONE_SEES } from "./pictures.js";
import { readSettings, setUpSettings, typedSettings } from "./settings.js";
import { load, save } from "./storage.js";
import { Transcript, explain } from "./transcript.js";

const NONE_CHOSEN = "Tick at least one model at the top.";
const NONE_HEARS = "No model here hears speech. Start qiln serve with one, such as openai/whisper-base.";
const message = $("#message");
const dialog = $("#key-dialog");
const saved = load("state") ?? {};
const undoable = []; // what Edit and New chat have removed since the last message
const picker = new Picker(saved.names);
const attachments = new Attachments(showProblem, takeRecordings);
const transcript = new Transcript({
  edit,
  retry,
  forget,
  stop: (reply) => conversation.stop([reply]),
});
const conversation = new Conversation(
  saved.turns ?? [],
  (reply) => transcript.update(reply),
  ended,
);

/** Lists the models, and asks for the key if the server wants one. Gives the error, if any. */
async function connect() {
  try {
    picker.show(await fetchModels());
    attachments.offerFor(picker.chosen);
    $("#attach-recording").hidden = !picker.canHear;
    // Closing the file chooser leads here too, and must not hide what is wrong with a file.
    if (!$("#problem button").hidden) showProblem("");
    if (dialog.open) {
      dialog.close();
      message.focus();
    }
  } catch (error) {
    const needsKey = error.code === "invalid_api_key";
    if (picker.isEmpty) $("#introduction").textContent = "Not connected yet.";
    showProblem(needsKey ? "This server needs a key." : error.message, true);
    if (needsKey && !dialog.open) dialog.showModal();
    return error;
  }
}

async function submitKey(event) {
  event.preventDefault();
  const [field, complaint] = [$("input", dialog), $(".error", dialog)];
  setKey(field.value.trim());
  const error = await connect();
  const isWrong = error?.code === "invalid_api_key";
  complaint.hidden = !error;
  complaint.textContent = isWrong ? "That key is wrong. Check it, and try again." : error?.message;
  if (error) field.select();
  else field.value = "";
}

function showProblem(text, canReconnect = false) {
  $("#problem").hidden = !text;
  $("#problem p").textContent = text;
  $("#problem button").hidden = !canReconnect;
}

function send() {
  if (conversation.isBusy) return showProblem("Wait for the replies to end, or stop them.");
  if (attachments.isLoading) return showProblem("A picture is still being read. Send again.");
  const { pictures } = attachments;
  if (!message.value.trim() && !pictures.length) return;
  if (picker.isEmpty) return connect();
  if (!picker.chosen.length)
    return showProblem(picker.usable.length ? NONE_CHOSEN : "No model here can write text.");
  if (pictures.length && !picker.chosen.some(({ pixels }) => pixels)) return showProblem(NONE_SEES);
  const settings = readSettings();
  if (!settings) return;
  conversation.ask(message.value, pictures, picker.chosen, settings);
  undoable.length = 0;
  attachments.show([]);
  showTurns("");
}

/** Transcribes the recordings among these files, and gives back the others. */
function takeRecordings(files) {
  const isSound = ({ type }) => type.startsWith("audio/");
  // Browsers call WebM and MP4 video whatever is in them, and give some recordings no type.
  const isRecording = (file) => (picker.canHear ? !file.type.startsWith("image/") : isSound(file));
  const recordings = files.filter(isRecording);
  if (!recordings.length) return files;
  if (!picker.listeners.length) {
    showProblem(picker.canHear ? "Tick a model that hears, at the top." : NONE_HEARS);
    return [];
  }
  for (const file of recordings) conversation.transcribe(file, picker.listeners);
  undoable.length = 0;
  showTurns(message.value);
  return files.filter((file) => !isRecording(file));
}

function retry(reply, changes = {}) {
  const settings = readSettings();
  if (!settings) return;
  conversation.generate(Object.assign(reply, changes), settings);
  transcript.update(reply);
  showBusy();
}

function forget(reply) {
  retry(reply, { forgets: true });
  message.focus(); // the button that had the focus is gone
}

function edit() {
  const turns = conversation.truncate(-1);
  const [{ prompt, pictures = [] }] = turns;
  const [before, after] = [message.value, [prompt, message.value].filter(Boolean).join("\n\n")];
  undoable.push({ label: "Undo edit", turns, pictures, before, after });
  attachments.show([...pictures, ...attachments.pictures]);
  showTurns(after);
}

function newChat() {
  const turns = conversation.truncate(0);
  if (turns.length) undoable.push({ label: "Undo new chat", turns, pictures: [] });
  showTurns(message.value);
}

function undo() {
  const { turns, pictures, before, after } = undoable.pop();
  conversation.turns.push(...turns);
  attachments.show(attachments.pictures.filter((picture) => !pictures.includes(picture)));
  showTurns(message.value === after ? before : message.value); // what was typed since stays
}

function ended(reply) {
  transcript.update(reply);
  showBusy();
  announce(`${reply.name}: ${reply.error ? explain(reply) : `${reply.state}.`}`);
  if (["invalid_api_key", "model_not_found"].includes(reply.error?.code)) connect();
  else if (picker.changes && !conversation.isBusy) fetchModels().then(picker.show.bind(picker), () => {});
}

function showTurns(draft) {
  message.value = draft;
  fitMessage();
  $("#undo").hidden = !undoable.length;
  $("#undo").textContent = undoable.at(-1)?.label ?? "";
  transcript.show(conversation.turns);
  showBusy();
  message.focus();
}

function showBusy() {
  $("#send").disabled = conversation.isBusy;
  $("#stop").hidden = !conversation.isBusy;
  showProblem("");
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function saveState() {
  const state = { names: picker.names, settings: typedSettings(), draft: message.value };
  // Where the turns do not fit, older ones must not come back in their place.
  const whole = { ...state, turns: conversation.turns, pictures: attachments.pictures };
  return save("state", whole) || (save("state", state), false);
}

message.oninput = fitMessage;
message.onkeydown = (event) => {
  // The Enter that confirms an input method's text sends nothing. Safari shows it by its code alone.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing && !dialog.open) conversation.stop();
};
// These move what is under the pointer, so the second of two clicks would land on something else.
const MOVING = ".edit, .stop, .retry, .forget, #send, #undo";
document.addEventListener(
  "click",
  (event) => event.detail > 1 && event.target.closest(MOVING) && event.stopPropagation(),
  { capture: true },
);
$("#send").onclick = send;
$("#stop").onclick = () => conversation.stop();
$("#undo").onclick = undo;
$("#attach-recording").onclick = () => $("#recording-files").click();
$("#recording-files").onchange = ({ target }) => {
  takeRecordings([...target.files]);
  target.value = ""; // so that the same file can be chosen again
};
$("#new-chat").onclick = newChat;
$("#models").onchange = () => {
  attachments.offerFor(picker.chosen);
  if ([NONE_CHOSEN, NONE_SEES].includes($("#problem p").textContent)) showProblem("");
};
$("#problem button").onclick = connect;
$("form", dialog).onsubmit = submitKey;
// Adapters come and go while the server runs.
window.onfocus = () => !dialog.open && !conversation.isBusy && connect();
document.onvisibilitychange = saveState;
window.onbeforeunload = (event) => {
  if (!saveState() && conversation.turns.length) event.preventDefault();
};

// A silent server causes no redraw, and its silence is to be told.
setInterval(() => conversation.replies.filter(isActive).forEach((reply) => transcript.update(reply)), 1000);

$("#introduction").textContent = "Waiting for the server to list its models…";
setUpSettings(saved.settings);
attachments.show(saved.pictures ?? []);
showTurns(message.value || (saved.draft ?? ""));
connect();
