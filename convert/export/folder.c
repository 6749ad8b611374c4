#include "convert/export/folder.h"

#include <stdlib.h>

#include "base/path.h"

/* The path of `name`, with room made for it in the list. */
static char *next_path(export_folder *folder, const char *name) {
    return ARRAY_RESERVE(folder->files, folder->capacity, folder->count + 1) ? path_join(folder->path, name)
                                                                             : NULL;
}

static bool keep_path(export_folder *folder, char *path, bool was_made) {
    if (was_made)
        folder->files[folder->count++] = path;
    else
        free(path);
    return was_made;
}

bool export_make_subfolder(export_folder *folder, const char *name, sluice_error *error) {
    char *path = next_path(folder, name);
    return path ? keep_path(folder, path, os_make_folders(path, error)) : fail_memory(error);
}

bool export_file_open(export_folder *folder, const char *name, file_draft *draft, sluice_error *error) {
    char *path = next_path(folder, name);
    return path ? keep_path(folder, path, draft_open(draft, path, error)) : fail_memory(error);
}

bool export_file_close(export_folder *folder, file_draft *draft, bool is_whole, sluice_error *error) {
    sluice_error problem;
    if (draft_close_guarded(draft, is_whole, NULL, &problem))
        return true;
    if (draft->set_aside && folder->clash.status == SLUICE_OK)
        folder->clash = problem;
    /* What is under the name is ours only if the rename worked and then its flush failed. */
    if (!is_whole || draft->set_aside)
        free(folder->files[--folder->count]);
    return is_whole && (draft->set_aside || fail(error, problem.status, "%s", problem.message));
}

bool export_folder_close(export_folder *folder, bool is_whole, sluice_error *error) {
    /* Backwards, so that a subfolder is empty when its turn comes. */
    for (size_t i = folder->count; i-- > 0;) {
        if (!is_whole)
            os_remove(folder->files[i], NULL);
        free(folder->files[i]);
    }
    free(folder->files);
    return is_whole && (folder->clash.status == SLUICE_OK ||
                        fail(error, folder->clash.status, "%s", folder->clash.message));
}
